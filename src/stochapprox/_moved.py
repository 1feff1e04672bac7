"""Where the classes and functions that released pickles name have gone.

A pickle names each by the module that defined it. Importing `stochapprox` lets Python import those
old modules, as stand-ins that look their names up in `MOVED`.
"""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_REPLACED = "_solver.stored.release_1:StoredSearchPart"
# By old module: the module that now has its names, and those that changed, as "module:name".
MOVED: dict[str, tuple[str, dict[str, str]]] = {
    **{
        f"_solver.{name}": (f"_solver.{folder}.{name}", {})
        for folder, names in {
            "records": "random_stop running_sums thinned_path",
            "search": "local_fit moments noise_memory perturbation pinning probe_radii "
            "tail_averages tuning",
        }.items()
        for name in names.split()
    },
    "_solver.retreat": ("_solver", {"Retreat": _REPLACED}),
    "_solver.summary": ("_solver", {"Summary": "_solver.stored.release_2:StoredSummary"}),
    "compression._placements": (
        "compression._oracles",
        {"_CompressedFeed": "compression._oracles:_CompressedState"},
    ),
    "em._mixed": ("em._mixed_effects", {}),
    "em._mixed.estimation": ("em._mixed_effects.estimation", {}),
    "em._mixed.model": ("em._mixed_effects.model", {}),
    "em._mixed.result": ("em._mixed_effects.result", {}),
    "em._mixed.saving": ("em._mixed_effects.saving", {}),
    "em._mixed.structure": ("em._mixed_effects.structure", {}),
    "em._mixture": ("em._gaussian_mixture", {}),
    "em._mixture.estimator": (
        "em._gaussian_mixture.estimator",
        {"ConvergenceWarning": "em._gaussian_mixture.estimator:MixtureConvergenceWarning"},
    ),
    "em._monte_carlo": (
        "em._monte_carlo_em",
        {"_SimulatedFeed": "em._monte_carlo_em:_SimulatedState"},
    ),
    "em._oracles": (
        "em._finite_sum_em",
        {"GuardedSpiderFeed": "em._finite_sum_em:GuardedSpiderState"},
    ),
    "optim._codecs": ("optim._distributed.codecs", {}),
    "optim._communication": ("optim._distributed.compression", {}),
    "optim._momentum_key": (
        "optim._momentum_setting",
        {
            "_Echo": "optim._momentum_setting:StoredEcho",
            "_EchoKey": "optim._momentum_setting:StoredEchoKey",
        },
    ),
    "solver": ("_solver", {}),
    "solver.finite_sums": (
        "_solver.finite_sums",
        {
            "MiniBatchFeed": "_solver.finite_sums:MiniBatchState",
            "SpiderFeed": "_solver.finite_sums:SpiderState",
        },
    ),
    "solver.loop": (
        "_solver.loop",
        {
            "Loop": "_solver.stored.release_1:StoredLoop",
            "Settings": "_solver.stored.release_1:StoredSettings",
        },
    ),
    "solver.matrix_tuner": ("_solver.stored.release_1", {"MatrixTuner": _REPLACED}),
    "solver.moments": ("_solver.stored.release_1", {"Moments": _REPLACED}),
    "solver.oracles": ("_solver.oracles", {"_FunctionFeed": "_solver.oracles:FunctionState"}),
    "solver.rules": (
        "_solver.rules",
        {
            "BCOSRule": "_solver.bcos_rules:BCOSRule",
            "ConceptualBCOSRule": "_solver.bcos_rules:ConceptualBCOSRule",
            "Stepper": "_solver.stored.release_1:StoredRuleState",
            "_BCOSStepper": "_solver.stored.release_1:StoredRuleState",
            "_ConceptualStepper": "_solver.stored.release_1:StoredRuleState",
            "_MomentumStepper": "_solver.stored.release_1:StoredRuleState",
            "_PolyakStepper": "_solver.stored.release_1:StoredRuleState",
        },
    ),
    "solver.run": ("_solver.run", {"solve": "_solver.solve:solve"}),
    "solver.scalar_tuner": ("_solver.stored.release_1", {"ScalarTuner": _REPLACED}),
    "solver.schedules": ("_solver.schedules", {}),
    "solver.tally": (
        "_solver.records.running_sums",
        {
            "Summary": "_solver.stored.release_2:StoredSummary",
            "RandomStop": "_solver.records.random_stop:RandomStop",
            "Tally": "_solver.records.running_sums:RunningSums",
        },
    ),
}
_PACKAGE = "stochapprox."


class _OldModules(MetaPathFinder, Loader):
    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if fullname.startswith(_PACKAGE) and fullname.removeprefix(_PACKAGE) in MOVED:
            return ModuleSpec(fullname, self, is_package=True)
        return None

    def exec_module(self, module: ModuleType) -> None:
        home, changed = MOVED[module.__name__.removeprefix(_PACKAGE)]

        def look_up(name: str) -> Any:
            new_module, new_name = changed.get(name, f"{home}:{name}").split(":")
            return getattr(import_module(_PACKAGE + new_module), new_name)

        vars(module)["__getattr__"] = look_up


def install() -> None:
    # First, because Python would take a stale `__pycache__` of an old package for the package.
    sys.meta_path.insert(0, _OldModules())
