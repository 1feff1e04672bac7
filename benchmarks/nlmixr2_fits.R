# Fit one study with nlmixr2's SAEM at its defaults, on all the cores, and print its seconds and
# estimates. Arguments: the model's name, its event table, and a seed.
suppressMessages(library(nlmixr2))
rxode2::setRxThreads(parallel::detectCores())
arguments <- commandArgs(trailingOnly = TRUE)
events <- read.csv(arguments[2])

phenobarbital <- function() {
  ini({
    log_CL <- log(0.005); log_V <- 0; V_LOW <- 0.01
    var_CL ~ 0.1; var_V ~ 0.1
    proportional <- 0.2
  })
  model({
    cl <- exp(log_CL + var_CL) * WT
    v <- exp(log_V + var_V + V_LOW * LOW) * WT
    cp <- linCmt()
    cp ~ prop(proportional)
  })
}

warfarin <- function() {
  ini({
    log_ka <- 0; log_V <- log(8); log_CL <- log(0.1); log_lag <- log(0.5)
    var_ka ~ 0.5; var_V ~ 0.1; var_CL ~ 0.1; var_lag ~ 0.5
    additive <- 0.5; proportional <- 0.1
  })
  model({
    ka <- exp(log_ka + var_ka)
    v <- exp(log_V + var_V)
    cl <- exp(log_CL + var_CL)
    delay <- exp(log_lag + var_lag)
    alag(depot) <- delay
    # As equations, because with linCmt() its SAEM leaves the lag at its start.
    d/dt(depot) <- -ka * depot
    d/dt(central) <- ka * depot - cl / v * central
    cp <- central / v
    cp ~ add(additive) + prop(proportional)
  })
}

saturable <- function() {
  ini({
    log_V <- log(50); log_Vmax <- log(700); log_Km <- log(400)
    var_V ~ 0.1; var_Vmax ~ 0.1; var_Km ~ 0.1
    proportional <- 0.3
  })
  model({
    v <- exp(log_V + var_V)
    vmax <- exp(log_Vmax + var_Vmax)
    km <- exp(log_Km + var_Km)
    d/dt(central) <- -vmax * (central / v) / (km + central / v)
    cp <- central / v
    cp ~ prop(proportional)
  })
}

covariates <- function() {
  ini({
    log_CL <- 0; log_V <- log(10)
    CL_WT <- 0.01; CL_AGE <- 0.01; CL_SEX <- 0.01; V_WT <- 0.01; V_AGE <- 0.01; V_SEX <- 0.01
    var_CL + var_V ~ c(0.3, 0.01, 0.3)
    proportional <- 0.3
  })
  model({
    cl <- exp(log_CL + var_CL + CL_WT * LOGWT + CL_AGE * LOGAGE + CL_SEX * SEX)
    v <- exp(log_V + var_V + V_WT * LOGWT + V_AGE * LOGAGE + V_SEX * SEX)
    cp <- linCmt()
    cp ~ prop(proportional)
  })
}

censored <- function() {
  ini({
    log_CL <- log(2); log_V <- log(10); log_Q <- 0; log_V2 <- log(20)
    var_CL + var_V + var_Q + var_V2 ~ c(0.3, 0.01, 0.3, 0.01, 0.01, 0.3, 0.01, 0.01, 0.01, 0.3)
    lognormal <- 0.5
  })
  model({
    cl <- exp(log_CL + var_CL)
    v <- exp(log_V + var_V)
    q <- exp(log_Q + var_Q)
    vp <- exp(log_V2 + var_V2)
    cp <- linCmt()
    cp ~ lnorm(lognormal)
  })
}

# The concentrations alone: its SAEM refuses a binary outcome.
binary <- function() {
  ini({
    log_ka <- 0; log_V <- log(10); log_CL <- log(5)
    var_ka + var_V + var_CL ~ c(0.3, 0.01, 0.3, 0.01, 0.01, 0.3)
    proportional <- 0.3
  })
  model({
    ka <- exp(log_ka + var_ka)
    v <- exp(log_V + var_V)
    cl <- exp(log_CL + var_CL)
    cp <- 1000 * linCmt()
    cp ~ prop(proportional)
  })
}

binding <- function() {
  ini({
    log_V <- log(30); log_k10 <- log(0.2); log_k12 <- 0; log_k21 <- 0
    log_Vm <- log(5); log_Km <- 0; log_k03 <- log(20); log_k30 <- 0
    var_V + var_k10 + var_k12 + var_k21 + var_Vm + var_Km + var_k03 + var_k30 ~ c(
      0.3, 0.01, 0.3, 0.01, 0.01, 0.3, 0.01, 0.01, 0.01, 0.3, 0.01, 0.01, 0.01, 0.01, 0.3,
      0.01, 0.01, 0.01, 0.01, 0.01, 0.3, 0.01, 0.01, 0.01, 0.01, 0.01, 0.01, 0.3,
      0.01, 0.01, 0.01, 0.01, 0.01, 0.01, 0.01, 0.3
    )
    proportional_1 <- 0.3; proportional_3 <- 0.3
  })
  model({
    v <- exp(log_V + var_V)
    k10 <- exp(log_k10 + var_k10)
    k12 <- exp(log_k12 + var_k12)
    k21 <- exp(log_k21 + var_k21)
    vm <- exp(log_Vm + var_Vm)
    km <- exp(log_Km + var_Km)
    k03 <- exp(log_k03 + var_k03)
    k30 <- exp(log_k30 + var_k30)
    bound <- drug * target / (drug + km * v)
    d/dt(drug) <- -(k10 + k12) * drug + k21 * tissue - vm * bound
    d/dt(tissue) <- k12 * drug - k21 * tissue
    d/dt(target) <- k03 - k30 * target - (vm - k30) * bound
    target(0) <- k03 / k30
    cdrug <- drug / v
    ctarget <- target / v
    cdrug ~ prop(proportional_1)
    ctarget ~ prop(proportional_3)
  })
}

# A smaller model than ours: it has no sites, and fails with two effects of occasions.
occasions <- function() {
  ini({
    log_CL <- 0; log_V <- log(10)
    var_CL + var_V ~ c(0.3, 0.01, 0.3)
    occasion_CL ~ 0.1 | OCC
    proportional <- 0.3
  })
  model({
    cl <- exp(log_CL + var_CL + occasion_CL)
    v <- exp(log_V + var_V)
    cp <- linCmt()
    cp ~ prop(proportional)
  })
}

# With a lag and two outputs its SAEM fails, and ends with errors as large as the responses.
response <- function() {
  ini({
    log_ka <- 0; log_CL <- log(0.1); log_V <- log(10)
    log_baseline <- log(100); log_kout <- log(0.1); log_IC50 <- log(2)
    var_ka ~ 0.5; var_CL ~ 0.1; var_V ~ 0.1
    var_baseline ~ 0.1; var_kout ~ 0.1; var_IC50 ~ 0.1
    additive_cp <- 0.5; proportional_cp <- 0.1; additive_pca <- 5
  })
  model({
    ka <- exp(log_ka + var_ka)
    cl <- exp(log_CL + var_CL)
    v <- exp(log_V + var_V)
    start <- exp(log_baseline + var_baseline)
    kout <- exp(log_kout + var_kout)
    ic50 <- exp(log_IC50 + var_IC50)
    d/dt(depot) <- -ka * depot
    d/dt(central) <- ka * depot - cl / v * central
    cp <- central / v
    d/dt(activity) <- kout * (start * ic50 / (ic50 + cp) - activity)
    activity(0) <- start
    pca <- activity
    cp ~ add(additive_cp) + prop(proportional_cp) + combined1()
    pca ~ add(additive_pca)
  })
}

control <- saemControl(seed = as.integer(arguments[3]), print = 0, calcTables = FALSE)
seconds <- system.time(
  fit <- suppressMessages(nlmixr2(get(arguments[1]), events, "saem", control))
)[["elapsed"]]
between_subjects <- if (is.list(fit$omega)) fit$omega$id else fit$omega
# `saem` is the algorithm alone, without building the model or the standard errors.
results <- c(seconds = seconds, saem = fit$time$saem, fit$theta, diag(between_subjects))
cat("\nRESULT", paste0(names(results), "=", results), "\n")
