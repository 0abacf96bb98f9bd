# Writes the data and the peers' answers in this directory. Run it from here: Rscript make.R
suppressMessages({
  library(lme4); library(mmrm); library(lavaan); library(metafor); library(phylolm); library(OpenMx); library(jsonlite)
})

write_table <- function(table, name) {
  write.csv(table, paste0(name, ".csv"), row.names = FALSE, quote = FALSE, na = "")
  read.csv(paste0(name, ".csv"), stringsAsFactors = TRUE)
}
write_answers <- function(answers, name) {
  lines <- vapply(answers, toJSON, "", auto_unbox = TRUE, digits = I(10))
  writeLines(c("[", paste0(lines, c(rep(",", length(lines) - 1), "")), "]"), paste0(name, ".json"))
}

# lme4. Every table has the columns subject, time and y.
growth <- list(
  sleep = with(sleepstudy, data.frame(subject = Subject, time = Days, y = Reaction)),
  boys = with(nlme::Oxboys, data.frame(subject = Subject, time = age, y = height)),
  chicks = with(ChickWeight, data.frame(subject = Chick, diet = Diet, time = Time, y = weight)),
  pines = with(Loblolly, data.frame(subject = Seed, time = age, y = height)),
  oranges = with(Orange, data.frame(subject = Tree, time = age / 365, y = circumference)),
  dyestuff = with(Dyestuff2, data.frame(subject = Batch, time = 1:5, y = Yield)))
growth <- Map(write_table, growth, names(growth))
models <- list(
  c("sleep", "1 + time", "1 + time", "|"), c("sleep", "1 + time", "1 + time", "||"),
  c("boys", "1 + time", "1 + time", "|"), c("chicks", "time * C(diet)", "1 + time", "|"),
  c("pines", "1 + time", "1 + time", "|"), c("oranges", "1 + time", "1 + time", "|"), c("dyestuff", "1", "1", "|"))
answers <- list()
for (model in models) for (reml in c(FALSE, TRUE)) {
  formula <- sprintf("y ~ %s + (%s %s subject)", sub("C\\(", "factor(", model[2]), model[3], model[4])
  control <- lmerControl(optimizer = "bobyqa", optCtrl = list(rhoend = 1e-10))
  fit <- suppressMessages(lmer(as.formula(formula), growth[[model[1]]], REML = reml, control = control))
  effects <- ranef(fit)$subject
  answers[[length(answers) + 1]] <- list(
    data = model[1], call = formula, mean = model[2], random = model[3], diagonal = model[4] == "||", reml = reml,
    singular = isSingular(fit), log_likelihood = as.numeric(logLik(fit)), residual_variance = sigma(fit)^2,
    effect_covariance = as.matrix(Matrix::bdiag(VarCorr(fit))), coefficients = I(unname(fixef(fit))),
    standard_errors = I(unname(sqrt(diag(as.matrix(vcov(fit)))))),
    subjects = head(rownames(effects), 5), random_effects = unname(head(as.matrix(effects), 5)))
}
write_answers(answers, "lme4")

# mmrm, with one covariance for each group.
trials <- list(
  blues = c("patient", "month", "bdi", "treatment", "baseline + drug + treatment * C(month)"),
  milk = c("cow", "week", "protein", "diet", "diet + week"))
answers <- list()
for (name in names(trials)) for (structure in c("us", "cs", "toep")) for (reml in c(FALSE, TRUE)) {
  trial <- trials[[name]]
  long <- na.omit(read.csv(sprintf("../gaps/%s.csv", name), stringsAsFactors = TRUE))
  long$subject <- factor(long[[trial[1]]])
  long$visit <- factor(long[[trial[2]]])
  formula <- sprintf("%s ~ %s + %s(visit | %s / subject)", trial[3], sub("C\\(", "factor(", trial[5]), structure, trial[4])
  fit <- mmrm(as.formula(formula), long, reml = reml)
  answers[[length(answers) + 1]] <- list(
    data = name, call = formula, subject = trial[1], visit = trial[2], response = trial[3], groups = trial[4],
    mean = trial[5], structure = structure, reml = reml, log_likelihood = as.numeric(logLik(fit)),
    variances = lapply(VarCorr(fit), function(covariance) unname(diag(covariance))))
}
write_answers(answers, "mmrm")

# lavaan, with several groups and free means in each.
ability <- write_table(HolzingerSwineford1939[c("school", paste0("x", 1:6))] |>
  transform(x1 = round(x1, 3), x4 = round(x4, 3), x6 = round(x6, 3)), "ability")
air <- write_table(with(airquality, data.frame(
  season = ifelse(Month %in% 7:8, "summer", "other"), ozone = Ozone / 10, solar = Solar.R / 100, wind = Wind,
  temperature = Temp / 10)), "air")
write_syntax <- function(names, label) {
  pairs <- which(upper.tri(diag(length(names)), diag = TRUE), arr.ind = TRUE)
  paste0(names[pairs[, 1]], " ~~ ", label(pairs[, 1], pairs[, 2]), "*", names[pairs[, 2]], collapse = "\n")
}
labels <- list(
  unstructured = function(i, j) sprintf("c(a%d%d, b%d%d)", i, j, i, j),
  compound_symmetry = function(i, j) ifelse(i == j, "c(va, vb)", "c(ca, cb)"),
  equal_variances = function(i, j) ifelse(i == j, sprintf("c(v%d, v%d)", i, i), sprintf("c(a%d%d, b%d%d)", i, j, i, j)))
answers <- list()
for (name in c("ability", "air")) {
  table <- get(name)
  variables <- names(table)[-1]
  syntaxes <- lapply(labels, write_syntax, names = variables)
  if (name == "ability") syntaxes$two_factors <- "visual =~ x1 + x2 + x3\ntextual =~ x4 + x5 + x6"
  for (model in names(syntaxes)) {
    fit <- suppressWarnings(sem(syntaxes[[model]], table, group = names(table)[1], missing = "ml", meanstructure = TRUE))
    measures <- fitMeasures(fit, c("logl", "chisq", "df", "npar"))
    answers[[length(answers) + 1]] <- list(
      data = name, groups = names(table)[1], model = model, log_likelihood = measures[["logl"]],
      chi_square = measures[["chisq"]], df = measures[["df"]], parameter_count = measures[["npar"]],
      covariances = lapply(fitted(fit), function(group) unname(unclass(group$cov))))
  }
}
write_answers(answers, "lavaan")

# metafor. REMLf = FALSE leaves log det XᵀX out of the restricted likelihood, as nlme and lme4 do.
bcg <- escalc("RR", tpos, tneg, cpos, cneg, data = dat.bcg)
bcg <- write_table(with(bcg, data.frame(study = trial, latitude = ablat, y = round(yi, 6), v = round(vi, 6))), "bcg")
teachers <- write_table(with(dat.raudenbush1985, data.frame(study, weeks = pmin(weeks, 3), y = yi, v = vi)), "teachers")
schools <- write_table(with(dat.konstantopoulos2011, data.frame(district, school, y = yi, v = vi)), "schools")
gums <- write_table(with(dat.berkey1998, data.frame(trial, outcome, y = yi, v_pd = v1i, v_al = v2i)), "gums")
answers <- list()
add_meta_analysis <- function(data, mean, reml, fit, variances) {
  answers[[length(answers) + 1]] <<- list(
    data = data, mean = mean, reml = reml, log_likelihood = as.numeric(logLik(fit)), variances = I(variances),
    coefficients = I(as.numeric(fit$beta)), standard_errors = I(fit$se))
}
for (reml in c(FALSE, TRUE)) {
  method <- if (reml) "REML" else "ML"
  for (model in list(c("bcg", "1"), c("bcg", "1 + latitude"), c("teachers", "1"), c("teachers", "1 + weeks"))) {
    fit <- rma(y, v, mods = as.formula(paste("~", model[2])), data = get(model[1]), method = method,
               control = list(REMLf = FALSE, threshold = 1e-10, maxiter = 1000))
    add_meta_analysis(model[1], model[2], reml, fit, fit$tau2)
  }
  fit <- rma.mv(y, v, random = ~ 1 | district / school, data = schools, method = method, control = list(REMLf = FALSE))
  add_meta_analysis("schools", "1", reml, fit, fit$sigma2)
  known <- bldiag(lapply(split(gums[c("v_pd", "v_al")], gums$trial), as.matrix))
  fit <- rma.mv(y, known, mods = ~ 0 + outcome, random = ~ outcome | trial, struct = "UN", data = gums,
                method = method, control = list(REMLf = FALSE))
  add_meta_analysis("gums", "0 + outcome", reml, fit, fit$tau2)
}
write_answers(answers, "metafor")

# phylolm: Brownian motion, with and without independent noise.
data(flowerSize, flowerTree, carnivora)
flowers <- write_table(data.frame(species = rownames(flowerSize), y = round(flowerSize$log_transformed_size, 6)), "flowers")
carnivora$Species <- factor(gsub("[^A-Za-z]+", "_", carnivora$Species))
carnivores <- write_table(with(carnivora, data.frame(
  species = Species, log_body = round(log(SW), 5), y = round(log(SB), 5))), "carnivores")
taxonomy <- compute.brlen(as.phylo(~ SuperFamily / Family / Genus / Species, data = carnivora))
taxonomy$node.label <- NULL
write.tree(flowerTree, "flowers.nwk", digits = 7)
write.tree(taxonomy, "carnivores.nwk", digits = 5)
answers <- list()
for (model in list(c("flowers", "1"), c("carnivores", "1 + log_body"))) for (noise in c(FALSE, TRUE)) {
  table <- get(model[1])
  rownames(table) <- table$species
  fit <- suppressWarnings(phylolm(as.formula(paste("y ~", model[2])), table, read.tree(paste0(model[1], ".nwk")),
                                  model = "BM", measurement_error = noise))
  answers[[length(answers) + 1]] <- list(
    data = model[1], mean = model[2], noise = noise, log_likelihood = fit$logLik, rate = fit$sigma2,
    noise_variance = fit$sigma2_error, coefficients = I(unname(coef(fit))))
}
write_answers(answers, "phylolm")

# OpenMx: additive genetic, common and unique environmental variance in the body mass of young female twins.
data(twinData)
twins <- subset(twinData, zyg %in% c(1, 3) & !(is.na(bmi1) & is.na(bmi2)))
twins <- write_table(with(twins, data.frame(
  zygosity = ifelse(zyg == 1, "MZ", "DZ"), first = round(bmi1, 2), second = round(bmi2, 2))), "twins")
make_group <- function(zygosity, relatedness) mxModel(
  zygosity, mxData(twins[twins$zygosity == zygosity, -1], "raw"),
  mxMatrix("Full", 1, 2, TRUE, 21, "mu", name = "means"),
  mxMatrix("Full", 1, 3, TRUE, c(0.3, 0.1, 0.2), c("A", "C", "E"), lbound = 0, name = "parts"),
  mxMatrix("Full", 1, 1, FALSE, relatedness, name = "r"),
  mxAlgebra(rbind(cbind(A + C + E, r * A + C), cbind(r * A + C, A + C + E)), name = "covariance"),
  mxExpectationNormal("covariance", "means", c("first", "second")), mxFitFunctionML())
fit <- mxRun(mxModel("ace", make_group("MZ", 1), make_group("DZ", 0.5), mxFitFunctionMultigroup(c("MZ", "DZ"))), silent = TRUE)
write_answers(list(list(
  data = "twins", log_likelihood = -fit$output$minimum / 2, parameters = as.list(fit$output$estimate))), "openmx")
