# The peer of the inference suite, in the form of the jobs in peers.R: a fit and its Kenward-Roger table.
mmrm_table_job <- function(table, structure) {
  library(mmrm)
  long <- as_trial(table)
  formula <- as.formula(sprintf("y ~ arm * visit + %s(visit | subject)", structure))
  run <- function() {
    fit <- mmrm(formula, long, method = "Kenward-Roger", vcov = "Kenward-Roger-Linear")
    list(fit = fit, table = coef(summary(fit)))
  }
  list(run = run, read = function(result) c(logLik(result$fit), result$fit$cov))
}
