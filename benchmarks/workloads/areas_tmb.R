# Rscript areas_tmb.R TEMPLATE ICAR_SCALE reads tracts.csv and edges.csv, and writes results.txt: the seconds to
# compile and to fit, then sigma, rho, the intercept and each area's effect.
library(TMB)

arguments <- commandArgs(trailingOnly = TRUE)
tracts <- read.csv("tracts.csv")
edges <- read.csv("edges.csv")
file.copy(arguments[1], "areas.cpp")
compile_seconds <- system.time(compile("areas.cpp", framework = "TMBad"))[["elapsed"]]
dyn.load(dynlib("areas"))

fit_seconds <- system.time({
  start <- rep(log(sum(tracts$injuries) / sum(tracts$exposure)), nrow(tracts))
  objective <- MakeADFun(
    data = list(
      injuries = tracts$injuries, exposure = tracts$exposure, left = edges[[1]] - 1L, right = edges[[2]] - 1L,
      icar_scale = as.numeric(arguments[2])
    ),
    parameters = list(log_sigma = 0, logit_rho = 0, spatial = start, log_rate = start),
    random = c("spatial", "log_rate"), DLL = "areas", silent = TRUE
  )
  fit <- nlminb(objective$par, objective$fn, objective$gr)
  estimates <- as.list(sdreport(objective), "Estimate")
})[["elapsed"]]
stopifnot(fit$convergence == 0)

intercept <- mean(estimates$spatial)
means <- c(exp(estimates$log_sigma), plogis(estimates$logit_rho), intercept, estimates$log_rate - intercept)
writeLines(as.character(c(compile_seconds, fit_seconds, means)), "results.txt")
