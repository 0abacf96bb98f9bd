# The jobs of suites/mixed.py, in the form that peers.R describes. `read` gives the log-likelihood and a placeholder.

slopes_job <- function(path) {
  library(lme4)
  long <- read.csv(path)
  control <- lmerControl(calc.derivs = FALSE)
  list(run = function() lmer(y ~ time + (time | subject), long, control = control), read = function(fit) c(logLik(fit), 1))
}

write_achievement <- function(path) {
  table <- with(nlme::MathAchieve, data.frame(subject = as.integer(School), time = SES, y = MathAch))
  write.csv(table, path, row.names = FALSE)
  path
}

# The file holds the trait, the covariate and then the kinship matrix, as columns of doubles.
kinship_job <- function(path, d) {
  library(gaston)
  RcppParallel::setThreadOptions(numThreads = 1)
  values <- matrix(readBin(path, "double", d * (d + 2)), d)
  y <- values[, 1]
  X <- cbind(1, values[, 2])
  K <- values[, -(1:2)]
  run <- function() {
    eigenK <- eigen(K, symmetric = TRUE)
    list(fit = lmm.diago(y, X, eigenK, verbose = FALSE), eigenK = eigenK)
  }
  # gaston does not return its restricted log-likelihood, so it is evaluated at the estimate.
  read <- function(result) with(result, {
    variances <- fit$tau * eigenK$values + fit$sigma2
    regression <- lm.wfit(crossprod(eigenK$vectors, X), drop(crossprod(eigenK$vectors, y)), 1 / variances)
    deviance <- sum(log(variances)) + 2 * sum(log(abs(diag(regression$qr$qr)))) + sum(regression$residuals^2 / variances)
    c(-(deviance + (d - 2) * log(2 * pi)) / 2, 1)
  })
  list(run = run, read = read)
}

phylogeny_job <- function(path, newick) {
  library(phylolm)
  table <- read.csv(path, row.names = 1)
  tree <- read.tree(text = newick)
  list(run = function() phylolm(y ~ x, table, tree, measurement_error = TRUE), read = function(fit) c(fit$logLik, 1))
}
