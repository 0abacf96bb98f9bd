# Writes the data and the answers in this directory. Run it here, with Rscript.
suppressPackageStartupMessages({
  library(nlme)
  library(mmrm)
  library(lavaan)
  library(jsonlite)
})

write_table <- function(table, name) write.csv(table, name, row.names = FALSE, quote = FALSE, na = "")
write_answers <- function(answers, name) {
  lines <- vapply(answers, toJSON, "", auto_unbox = TRUE, digits = I(10))
  writeLines(c("[", paste0(lines, c(rep(",", length(lines) - 1), "")), "]"), name)
}

# Repeated measures
trials <- list(
  blues = list(columns = c("patient", "month", "bdi"), mean = "baseline + treatment * visit"),
  milk = list(columns = c("cow", "week", "protein"), mean = "diet + visit")
)
answers <- list()
for (name in names(trials)) {
  trial <- trials[[name]]
  table <- read.csv(file.path("..", "gaps", paste0(name, ".csv")))
  table$subject <- factor(table[[trial$columns[1]]])
  table$time <- table[[trial$columns[2]]]
  table$visit <- factor(table$time)
  for (structure in c("ar1", "ar1h", "csh", "toeph", "ad", "adh", "sp_exp")) for (reml in c(FALSE, TRUE)) {
    index <- if (structure == "sp_exp") "time" else "visit"
    formula <- sprintf("%s ~ %s + %s(%s | subject)", trial$columns[3], trial$mean, structure, index)
    fit <- mmrm(as.formula(formula), table, reml = reml)
    answer <- list(
      data = name, structure = structure, reml = reml, formula = formula,
      log_likelihood = as.numeric(logLik(fit)), parameter_count = length(component(fit, "theta_est"))
    )
    if (structure != "sp_exp") answer$first_row <- unname(VarCorr(fit)[1, ])
    answers[[length(answers) + 1]] <- answer
  }
}
write_answers(answers, "mmrm.json")

# Spatial fields with a nugget
data(meuse, package = "sp")
fields <- list(
  meuse = data.frame(x = meuse$x, y = meuse$y, zinc = meuse$zinc, distance = round(meuse$dist, 5)),
  wheat = with(Wheat2, data.frame(x = longitude, y = latitude, yield = yield))
)
means <- list(meuse = "log(zinc) ~ sqrt(distance)", wheat = "yield ~ 1")
ranges <- list(meuse = 200, wheat = 15)
answers <- list()
for (name in names(fields)) {
  write_table(fields[[name]], paste0(name, ".csv"))
  for (kernel in c("corExp", "corGaus")) for (method in c("ML", "REML")) {
    correlation <- get(kernel)(c(ranges[[name]], 0.2), form = ~ x + y, nugget = TRUE)
    fit <- gls(as.formula(means[[name]]), fields[[name]], correlation, method = method, control = list(opt = "optim"))
    parameters <- coef(fit$modelStruct$corStruct, unconstrained = FALSE)
    answers[[length(answers) + 1]] <- list(
      data = name, kernel = kernel, reml = method == "REML", formula = means[[name]],
      log_likelihood = as.numeric(logLik(fit)), variance = fit$sigma^2,
      range = parameters[["range"]], nugget = parameters[["nugget"]]
    )
  }
}
write_answers(answers, "nlme.json")

# Single time series
series <- list(hormone = lh, huron = LakeHuron, approval = presidents)
answers <- list()
for (name in names(series)) {
  values <- series[[name]]
  write_table(data.frame(time = as.numeric(time(values)), value = as.numeric(values)), paste0(name, ".csv"))
  for (order in 1:3) {
    fit <- arima(values, c(order, 0, 0), method = "ML", optim.control = list(reltol = 1e-14))
    answers[[length(answers) + 1]] <- list(
      data = name, order = order, log_likelihood = fit$loglik, coefficients = I(unname(fit$coef[1:order])),
      standard_errors = I(unname(sqrt(diag(fit$var.coef))[1:order])), innovation_variance = fit$sigma2
    )
  }
}
write_answers(answers, "arima.json")

# Factor analysis
tests <- c("visual", "cubes", "lozenges", "paragraph", "sentence", "word", "addition", "counting", "capitals")
tables <- list(
  abilities = setNames(round(HolzingerSwineford1939[paste0("x", 1:9)], 3), tests),
  democracy = round(PoliticalDemocracy, 3),
  swiss = setNames(swiss, tolower(names(swiss)))
)
for (name in names(tables)) write_table(tables[[name]], paste0(name, ".csv"))
answers <- list()
for (name in names(tables)) for (rank in 1:3) {
  table <- tables[[name]]
  fit <- factanal(table, rank, rotation = "none", control = list(lower = 1e-4, opt = list(factr = 1e3)))
  n <- nrow(table)
  saturated <- -n / 2 * (ncol(table) * (log(2 * pi) + 1) + log(det(cov(table) * (n - 1) / n)))
  answers[[length(answers) + 1]] <- list(
    data = name, rank = rank, log_likelihood = saturated - n / 2 * fit$criteria[["objective"]],
    df = fit$dof, uniquenesses = unname(fit$uniquenesses)
  )
}
write_answers(answers, "factanal.json")

factors <- list(
  abilities = list(spatial = tests[1:3], verbal = tests[4:6], speed = tests[7:9]),
  abilities = list(spatial = tests[c(1:3, 9)], verbal = tests[4:6], speed = tests[7:9]),
  democracy = list(early = paste0("y", 1:4), late = paste0("y", 5:8), industry = paste0("x", 1:3))
)
answers <- list()
for (index in seq_along(factors)) {
  indicators <- factors[[index]]
  model <- paste(names(indicators), "=~", vapply(indicators, paste, "", collapse = " + "), collapse = "; ")
  fit <- cfa(model, tables[[names(factors)[index]]], std.lv = TRUE)
  rows <- subset(parameterEstimates(fit), se > 0)
  labels <- ifelse(
    rows$op == "=~", sprintf("loading(%s,%s)", rows$rhs, rows$lhs),
    ifelse(rows$lhs == rows$rhs, sprintf("unique(%s)", rows$lhs), sprintf("corr(%s,%s)", rows$lhs, rows$rhs))
  )
  answers[[index]] <- list(
    data = names(factors)[index], factors = indicators, log_likelihood = as.numeric(logLik(fit)),
    df = fitMeasures(fit, "df")[[1]], names = labels, estimates = rows$est, standard_errors = rows$se
  )
}
write_answers(answers, "lavaan.json")
