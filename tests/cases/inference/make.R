# Writes the data and the reference values in this directory. Run it from here: Rscript make.R
suppressMessages({library(mmrm); library(emmeans); library(lmerTest); library(lavaan); library(jsonlite)})

write_table <- function(table, name) write.csv(table, name, row.names = FALSE, quote = FALSE, na = "")
write_answers <- function(answers, name) {
  lines <- vapply(answers, toJSON, "", auto_unbox = TRUE, digits = I(8), dataframe = "columns", na = "null")
  writeLines(c("[", paste0(lines, c(rep(",", length(lines) - 1), "")), "]"), name)
}

write_table(with(fev_data, data.frame(subject = as.integer(USUBJID), visit = VISITN, arm = ARMCD, sex = SEX,
  baseline = round(FEV1_BL, 3), fev = round(FEV1, 3))), "fev.csv")
write_table(with(lme4::sleepstudy, data.frame(subject = Subject, day = Days, reaction = Reaction)), "sleep.csv")
write_table(with(ChickWeight, data.frame(chick = as.character(Chick), day = Time, diet = paste0("d", Diet), weight)),
  "chicks.csv")
write_table(with(nlme::Rail, data.frame(rail = as.character(Rail), replicate = 1:3, travel)), "rail.csv")
write_table(with(nlme::Oats, data.frame(block = as.character(Block), variety = Variety, nitro, yield)), "oats.csv")
write_table(round(HolzingerSwineford1939[paste0("x", 1:9)], 4), "holzinger.csv")
write_table(round(PoliticalDemocracy[paste0("y", 1:8)], 4), "democracy.csv")
write_table(round(100 * diff(log(EuStockMarkets)), 3), "stocks.csv")

# mmrm and emmeans

trials <- list(
  small = list(file = "inference/fev.csv", subject = "subject", visit = "visit", response = "fev", arm = "arm",
               formula = "arm * C(visit)", subject_count = 30),
  fev = list(file = "inference/fev.csv", subject = "subject", visit = "visit", response = "fev", arm = "arm",
             formula = "baseline + sex + arm * C(visit)", subject_count = 200),
  blues = list(file = "gaps/blues.csv", subject = "patient", visit = "month", response = "bdi", arm = "treatment",
               formula = "baseline + drug + treatment * C(month)", subject_count = 100),
  milk = list(file = "gaps/milk.csv", subject = "cow", visit = "week", response = "protein", arm = "diet",
              formula = "diet + C(week)", subject_count = 79))

mmrm_answer <- function(name, structure, method, reml = TRUE, grouped = FALSE) {
  trial <- trials[[name]]
  long <- read.csv(file.path("..", trial$file), stringsAsFactors = TRUE)
  long <- long[long[[trial$subject]] %in% unique(long[[trial$subject]])[1:trial$subject_count], ]
  for (column in c(trial$subject, trial$visit)) long[[column]] <- factor(long[[column]])
  formula <- sprintf("%s ~ %s + %s(%s | %s%s)", trial$response, gsub("C\\((\\w+)\\)", "\\1", trial$formula), structure,
                     trial$visit, if (grouped) paste(trial$arm, "/ ") else "", trial$subject)
  control <- mmrm_control(
    method = if (method == "kenward_roger") "Kenward-Roger" else "Satterthwaite",
    vcov = switch(method, kenward_roger = "Kenward-Roger-Linear", robust = "Empirical", "Asymptotic"),
    optimizer = "BFGS", optimizer_control = list(reltol = 1e-15, maxit = 5000))
  fit <- mmrm(as.formula(formula), long, reml = reml, control = control)
  table <- coef(summary(fit))
  tested <- grep(trial$arm, rownames(table))
  joint <- df_md(fit, diag(nrow(table))[tested, , drop = FALSE])
  means <- emmeans(fit, trial$arm, by = trial$visit)
  differences <- summary(pairs(means, reverse = TRUE, adjust = "none"))
  overall <- suppressMessages(emmeans(fit, trial$arm))
  columns <- function(grid) setNames(as.data.frame(grid)[c("emmean", "SE", "df")], c("estimate", "standard_error", "df"))
  c(list(name = name), trial, list(
    structure = structure, method = method, reml = reml, grouped = grouped, call = formula,
    log_likelihood = c(logLik(fit)), aic = AIC(fit), bic = BIC(fit),
    coefficients = list(estimate = unname(table[, 1]), standard_error = unname(table[, 2]), df = unname(table[, 3]),
                        p_value = unname(table[, 5])),
    joint = list(indices = I(tested - 1), df = joint$denom_df, statistic = joint$f_stat, p_value = joint$p_val),
    means = columns(means), overall_means = columns(overall),
    proportional_means = columns(suppressMessages(emmeans(fit, trial$arm, weights = "proportional"))),
    differences = with(differences, list(estimate = estimate, standard_error = SE, df = df, p_value = p.value)),
    tukey = I(summary(pairs(overall, reverse = TRUE, adjust = "tukey"))$p.value)))
}

answers <- list()
for (method in c("satterthwaite", "kenward_roger")) {
  for (name in names(trials)) answers <- c(answers, list(mmrm_answer(name, "us", method)))
  for (structure in c("cs", "toep", "ar1", "csh", "adh"))
    answers <- c(answers, list(mmrm_answer(if (structure %in% c("cs", "ar1")) "small" else "blues", structure, method)))
  answers <- c(answers, list(mmrm_answer("blues", "us", method, grouped = TRUE)))
}
answers <- c(answers, list(mmrm_answer("small", "us", "satterthwaite", reml = FALSE),
                           mmrm_answer("blues", "us", "robust"), mmrm_answer("small", "cs", "robust")))
write_answers(answers, "mmrm.json")

# lmerTest, and lme4's profile intervals

lmer_answer <- function(file, subject, response, formula, effects, reml, tested, profiled = !reml) {
  long <- read.csv(file.path("..", file), stringsAsFactors = TRUE)
  call <- sprintf("%s ~ %s + (%s | %s)", response, formula, effects, subject)
  control <- lmerControl(optimizer = "bobyqa", optCtrl = list(rhoend = 1e-10))
  fit <- do.call(lmer, list(as.formula(call), long, REML = reml, control = control))
  table <- coef(summary(fit))
  joint <- contestMD(fit, diag(nrow(table))[tested + 1, , drop = FALSE])
  answer <- list(file = file, subject = subject, response = response, formula = formula, effects = effects, reml = reml,
    call = call, log_likelihood = c(logLik(fit)), aic = AIC(fit), bic = BIC(fit),
    coefficients = list(estimate = I(unname(table[, 1])), standard_error = I(unname(table[, 2])),
                        df = I(unname(table[, 3])), p_value = I(unname(table[, 5]))),
    joint = list(indices = I(tested), df = joint$DenDF, statistic = joint$`F value`, p_value = joint$`Pr(>F)`))
  if (profiled) {
    # The standard deviations of the effects, their correlation, and the residual standard deviation.
    limits <- suppressWarnings(confint(profile(update(fit, control = lmerControl()), which = "theta_")))
    answer$profile <- unname(limits)
  }
  answer
}

answers <- list()
for (reml in c(TRUE, FALSE)) answers <- c(answers, list(
  lmer_answer("inference/rail.csv", "rail", "travel", "1", "1", reml, 0),
  lmer_answer("inference/sleep.csv", "subject", "reaction", "day", "1 + day", reml, 0:1),
  lmer_answer("inference/chicks.csv", "chick", "weight", "day * diet", "1 + day", reml, 5:7, profiled = FALSE),
  lmer_answer("gaps/blues.csv", "patient", "bdi", "baseline + treatment + month", "1", reml, 2:3)))
# A singular fit: the two effects have correlation 1.
answers <- c(answers, list(lmer_answer("inference/oats.csv", "block", "yield", "nitro + variety", "1 + nitro", TRUE, 2:3)))
write_answers(answers, "lmer.json")

# lavaan, on standardised columns

lavaan_answer <- function(file, structure, group_sizes = NULL) {
  data <- as.data.frame(scale(read.csv(file.path("..", file))))
  names <- names(data)
  pairs <- subset(expand.grid(i = seq_along(names), j = seq_along(names)), i <= j)
  loads <- function(sizes) paste0("f", seq_along(sizes), " =~ ", tapply(names, rep(seq_along(sizes), sizes), paste, collapse = " + "))
  lines <- with(pairs, switch(structure,
    toeplitz = sprintf("%s ~~ lag%d * %s", names[i], j - i, names[j]),
    compound_symmetry = sprintf("%s ~~ %s * %s", names[i], ifelse(i == j, "variance", "covariance"), names[j]),
    one_factor = loads(length(names)), two_factors = loads(c(4, 4)), three_factors = loads(c(3, 3, 3))))
  estimator <- if (anyNA(data)) list(estimator = "MLR", missing = "ml") else list(estimator = "MLM")
  if (length(group_sizes)) {
    data$group <- rep(seq_along(group_sizes), group_sizes)
    estimator$group <- "group"
  }
  fit <- do.call(cfa, c(list(paste(lines, collapse = "\n"), data, std.lv = TRUE), estimator))
  estimates <- subset(parameterEstimates(fit), op != "~1" & se > 0)
  if (!is.null(estimates$label)) estimates <- estimates[!duplicated(estimates$label) | estimates$label == "", ]
  measures <- c("chisq", "df", "chisq.scaled", "pvalue.scaled", "chisq.scaling.factor", "rmsea", "rmsea.ci.lower",
                "rmsea.ci.upper", "cfi", "tli", "srmr", "srmr_bentler_nomean", "rmsea.robust", "cfi.robust", "aic", "bic")
  list(file = file, structure = structure, estimator = estimator$estimator, group_sizes = I(c(integer(), group_sizes)),
       parameters = with(estimates, list(name = paste0(lhs, op, rhs), estimate = est, standard_error = se)),
       measures = as.list(fitMeasures(fit)[measures]))
}

write_answers(list(
  lavaan_answer("inference/stocks.csv", "compound_symmetry"), lavaan_answer("inference/stocks.csv", "toeplitz"),
  lavaan_answer("inference/stocks.csv", "one_factor"), lavaan_answer("compound_symmetry_orthodont.csv", "compound_symmetry"),
  lavaan_answer("compound_symmetry_orthodont.csv", "toeplitz"), lavaan_answer("inference/democracy.csv", "two_factors"),
  lavaan_answer("inference/holzinger.csv", "three_factors"), lavaan_answer("gaps/airquality.csv", "one_factor"),
  lavaan_answer("inference/holzinger.csv", "three_factors", group_sizes = c(156, 145))), "lavaan.json")
