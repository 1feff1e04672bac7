"""Where a run goes when the user gives no step size. It may be as adaptive as it likes."""
