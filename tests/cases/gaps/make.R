# Writes the data and the answers in this folder. Run it from here: Rscript make.R
suppressMessages({library(nlme); library(lavaan); library(jsonlite)})

data(BtheB, package = "HSAUR3")
months <- c(2, 3, 5, 8)
patient <- rep(seq_len(nrow(BtheB)), each = length(months))
write.csv(
  data.frame(patient, treatment = BtheB$treatment[patient], drug = BtheB$drug[patient],
             baseline = BtheB$bdi.pre[patient], month = months,
             bdi = c(t(BtheB[paste0("bdi.", months, "m")]))),
  "blues.csv", row.names = FALSE, quote = FALSE, na = "")
write.csv(
  with(subset(as.data.frame(Milk), Time %in% 11:17), data.frame(cow = Cow, diet = Diet, week = Time, protein)),
  "milk.csv", row.names = FALSE, quote = FALSE)
write.csv(setNames(airquality[1:4], c("ozone", "solar", "wind", "temperature")),
          "airquality.csv", row.names = FALSE, quote = FALSE, na = "")

trials <- list(
  blues = list(subject = "patient", visit = "month", response = "bdi",
               formula = "baseline + drug + treatment * factor(month)"),
  milk = list(subject = "cow", visit = "week", response = "protein", formula = "diet + week"))

# The long table, with the columns that the stored calls name: `subject`, and `position` from 1 to d.
read_long <- function(name) {
  long <- na.omit(read.csv(paste0(name, ".csv"), stringsAsFactors = TRUE))
  long$subject <- factor(long[[trials[[name]]$subject]])
  long$position <- as.integer(factor(long[[trials[[name]]$visit]]))
  long
}

gls_answer <- function(name, structure, method) {
  trial <- trials[[name]]
  long <- read_long(name)
  d <- max(long$position)
  covariance <- switch(structure,
    unstructured = "corSymm(form = ~ position | subject), weights = varIdent(form = ~ 1 | position)",
    toeplitz = sprintf("corARMA(form = ~ position | subject, p = %d)", d - 1),
    compound_symmetry = "corCompSymm(form = ~ 1 | subject)")
  call <- sprintf("gls(%s ~ %s, long, correlation = %s, method = '%s')",
                  trial$response, trial$formula, covariance, method)
  fit <- eval(str2lang(call))
  complete <- names(which(table(long$subject) == d))[1]
  c(list(data = name), trial, list(
    structure = structure, method = method, call = call, values = nrow(long),
    log_likelihood = c(logLik(fit)), covariance = matrix(getVarCov(fit, individual = complete), d),
    coefficient_names = names(coef(fit)), coefficients = unname(coef(fit)),
    coefficient_standard_errors = unname(sqrt(diag(vcov(fit))))))
}

lavaan_answer <- function(name, structure) {
  if (name %in% names(trials)) {
    long <- read_long(name)
    wide <- as.data.frame(tapply(long[[trials[[name]]$response]], list(long$subject, paste0("v", long$position)), c))
  } else wide <- read.csv(paste0(name, ".csv"))
  pairs <- which(upper.tri(diag(ncol(wide)), diag = TRUE), arr.ind = TRUE)
  i <- pairs[, 1]; j <- pairs[, 2]
  tie <- switch(structure,
    unstructured = "",
    toeplitz = paste0("lag", j - i, "*"),
    compound_symmetry = ifelse(i == j, "variance*", "covariance*"),
    solar_wind_uncorrelated = ifelse(i == 2 & j == 3, "0*", ""))
  model <- paste(c(paste0(names(wide)[i], " ~~ ", tie, names(wide)[j]), paste(names(wide), "~ 1")), collapse = "; ")
  call <- sprintf("lavaan('%s', wide, missing = 'ml')", model)
  fit <- eval(str2lang(call))
  stopifnot(lavInspect(fit, "converged"))
  moments <- lavInspect(fit, "implied")
  c(list(data = name), trials[[name]][c("subject", "visit", "response")], list(
    structure = structure, call = call, values = sum(!is.na(wide)), log_likelihood = c(logLik(fit)),
    covariance = matrix(moments$cov[names(wide), names(wide)], ncol(wide)),
    mean = as.vector(moments$mean[names(wide)])))
}

# One answer a line.
store <- function(package, answers) {
  lines <- vapply(answers, toJSON, "", auto_unbox = TRUE, digits = I(11), USE.NAMES = FALSE)
  writeLines(c(sprintf('{"peer": "%s %s, R %s", "answers": [', package, packageVersion(package), getRversion()),
               paste(lines, collapse = ",\n"), "]}"), paste0(package, ".json"))
}

structures <- c("unstructured", "toeplitz", "compound_symmetry")
grid <- expand.grid(method = c("ML", "REML"), structure = structures, name = names(trials), stringsAsFactors = FALSE)
store("nlme", Map(gls_answer, grid$name, grid$structure, grid$method))
grid <- unique(grid[c("name", "structure")])
store("lavaan", Map(lavaan_answer, c(grid$name, "airquality", "airquality"),
                    c(grid$structure, "unstructured", "solar_wind_uncorrelated")))
