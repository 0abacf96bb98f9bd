# Evaluates each line of standard input and prints its value, for r_peers.py.
#
# Each *_job function returns `run`, which goes from the raw data to a fit and is timed, and `read`, which gives the
# log-likelihood (or NA) and the covariance. Standard errors and tests are switched off wherever a package allows it,
# since conegauss works them out only on demand.

named <- function(X) `colnames<-`(X, paste0("v", seq_len(ncol(X)) - 1))
covariance_of <- function(X) crossprod(sweep(X, 2, colMeans(X))) / nrow(X)
as_long <- function(X) data.frame(y = c(t(X)), t = seq_len(ncol(X)) - 1, id = factor(rep(seq_len(nrow(X)), each = ncol(X))))

lavaan_job <- function(X, model, rescale) {
  library(lavaan)
  X <- named(X)
  unit <- if (rescale) mean(diag(covariance_of(X))) else 1
  list(
    run = function() lavaan(model, sample.cov = covariance_of(X) / unit, sample.nobs = nrow(X),
                            sample.cov.rescale = FALSE, likelihood = "normal", control = list(rel.tol = 1e-10),
                            se = "none", test = "none", baseline = FALSE, h1 = FALSE, check.post = FALSE),
    read = function(fit) c(NA, unit * lavInspect(fit, "implied")$cov[colnames(X), colnames(X)]))
}

OpenMx_job <- function(X, kind, lower, upper) {
  library(OpenMx)
  settings <- list("Default optimizer" = "SLSQP", "Optimality tolerance" = 1e-14, "Calculate Hessian" = "No",
                   "Standard Errors" = "No", "Number of Threads" = 1)
  for (key in names(settings)) mxOption(NULL, key, settings[[key]])
  X <- named(X)
  d <- ncol(X)
  lag <- abs(row(lower) - col(lower))
  is_toeplitz <- kind == "toeplitz"
  by_lag <- function(M) if (is_toeplitz) toeplitz(M[1, ]) else M
  run <- function() {
    S <- covariance_of(X)
    start <- if (is_toeplitz) toeplitz(c(tapply(S, lag, mean))) else cov2cor(S)
    start <- pmin(pmax(start, by_lag(lower), na.rm = TRUE), by_lag(upper), na.rm = TRUE)
    mxRun(silent = TRUE, mxModel(
      mxMatrix("Symm", d, d, free = is_toeplitz | lag > 0, values = unname(start + t(start)) / 2, name = "Sigma",
               labels = if (is_toeplitz) matrix(paste0("lag", lag), d) else NA,
               lbound = by_lag(lower), ubound = by_lag(upper)),
      mxMatrix("Full", 1, d, values = colMeans(X), name = "mu"),
      mxExpectationNormal("Sigma", "mu", dimnames = colnames(X)), mxFitFunctionML(), mxData(X, "raw")))
  }
  list(run = run, read = function(fit) c(NA, fit$Sigma$values))
}

ggm_job <- function(X, mask, blocks, tolerance) {
  library(ggm)
  X <- named(X)
  graph <- `dimnames<-`(mask - diag(ncol(X)), list(colnames(X), colnames(X)))
  run <- function() {
    S <- covariance_of(X)
    estimate <- 0 * S
    for (b in split(seq_along(blocks), blocks))
      estimate[b, b] <- fitCovGraph(graph[b, b], S[b, b], nrow(X), tol = tolerance)$Shat
    estimate
  }
  list(run = run, read = function(estimate) c(NA, estimate))
}

nlme_job <- function(X) {
  library(nlme)
  long <- as_long(X)
  list(
    run = function() gls(y ~ factor(t), long, correlation = corCompSymm(form = ~ 1 | id), method = "ML",
                         control = glsControl(tolerance = 1e-12, msTol = 1e-12, apVar = FALSE)),
    read = function(fit) c(NA, getVarCov(fit)))
}

lme4_job <- function(X) {
  library(lme4)
  long <- as_long(X)
  control <- lmerControl(optimizer = "bobyqa", optCtrl = list(rhoend = 1e-12), calc.derivs = FALSE)
  list(
    run = function() lmer(y ~ factor(t) + (1 | id) + (0 + t | id), long, REML = FALSE, control = control),
    read = function(fit) {
      variances <- as.data.frame(VarCorr(fit))$vcov
      c(NA, variances[1] + variances[2] * tcrossprod(unique(long$t)) + variances[3] * diag(ncol(X)))
    })
}

as_trial <- function(table) {
  data.frame(subject = factor(table[, 1]), position = table[, 2], visit = factor(table[, 2]), arm = table[, 3], y = table[, 4])
}

gls_job <- function(table, structure) {
  library(nlme)
  long <- as_trial(table)
  d <- nlevels(long$visit)
  run <- function() {
    control <- glsControl(apVar = FALSE)
    if (structure == "toeplitz")
      gls(y ~ arm * visit, long, corARMA(form = ~ position | subject, p = d - 1), control = control)
    else
      gls(y ~ arm * visit, long, corSymm(form = ~ position | subject), varIdent(form = ~ 1 | visit), control = control)
  }
  complete <- names(which(table(long$subject) == d))[1]
  list(run = run, read = function(fit) c(logLik(fit), getVarCov(fit, individual = complete)))
}

# fit_mmrm is the call beneath mmrm(), without its work for the degrees of freedom.
mmrm_job <- function(table, structure) {
  library(mmrm)
  long <- as_trial(table)
  term <- switch(structure, toeplitz = "toep(visit", unstructured = "us(visit", sp_exp = "sp_exp(position", paste0(structure, "(visit"))
  formula <- as.formula(paste0("y ~ arm * visit + ", term, " | subject)"))
  # For a spatial structure, mmrm reports the covariance of two points at distance 1.
  expand <- function(V) if (structure == "sp_exp") toeplitz(V[1, 1] * (V[1, 2] / V[1, 1])^(seq_len(nlevels(long$visit)) - 1)) else V
  list(run = function() fit_mmrm(formula, long, rep(1, nrow(long))), read = function(fit) c(logLik(fit), expand(fit$cov)))
}

timed <- function(job) {
  clocks <- function() c(as.numeric(Sys.time()), sum(proc.time()[1:2]))
  began <- clocks()
  fit <- job$run()
  seconds <- clocks() - began
  sprintf("%.17g", c(seconds, job$read(fit)))
}

versions <- function(packages) {
  installed <- Filter(function(name) nzchar(system.file(package = name)), packages)
  c(sprintf("R %s with %s", getRversion(), basename(extSoftVersion()[["BLAS"]])),
    vapply(installed, function(name) paste(name, packageVersion(name)), ""))
}

input <- file("stdin", "r")
while (length(line <- readLines(input, 1))) {
  failure <- function(mark) function(error) c(mark, gsub("\\s+", " ", conditionMessage(error)))
  reply <- tryCatch(c("@value", eval(str2lang(line))), packageNotFoundError = failure("@missing"), error = failure("@error"))
  cat("\n", paste(reply, collapse = "\t"), "\n", sep = "")
  flush(stdout())
}
