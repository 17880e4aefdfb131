# Runs once in an R kernel. `begin` binds what Python cells made, and `end` reports what a cell
# made and which files it touched. Nothing of this is in the global environment.
invisible(local(envir = new.env(parent = baseenv()), {
  home <- globalenv()
  largest_bytes <- 2^30
  shared <- character()    # Names that Python cells know too.
  reported <- character()  # Packages.
  folder <- order <- before <- shadowed <- disturbed <- NULL
  is_watching <- FALSE
  touched <- NULL

  note <- function(how, paths) {
    if (!is_watching || !is.character(paths)) return()
    is_watching <<- FALSE
    on.exit(is_watching <<- TRUE)
    for (path in paths[!is.na(paths) & nzchar(paths) & nchar(paths, "bytes") < 4000]) {
      way <- if (grepl("^(https?|ftps?)://", path, useBytes = TRUE)) "network" else how
      if (!way %in% c("variable", "command", "network")) {
        path <- path.expand(sub("^file://", "", path))
        if (!startsWith(path, "/")) path <- paste(getwd(), path, sep = "/")
      }
      key <- paste(way, path)
      if (is.null(touched[[key]])) touched[[key]] <- list(length(touched), way, path)
    }
  }
  opened <- function(description, open) {
    how <- c(r = "read", w = "write", a = "append")[substr(open[1], 1, 1)]
    note(if (is.na(how)) "look" else unname(how), description)
  }
  ran <- function(caller) if (identical(topenv(caller), home)) note("command", "command")

  # Each hook is a call, which goes at the start of that function of base R.
  hooks <- list(
    file = quote(opened(description, open)), gzfile = quote(opened(description, open)),
    bzfile = quote(opened(description, open)), xzfile = quote(opened(description, open)),
    unz = quote(opened(description, "r")),
    # Packages that read files natively call one of these first.
    path.expand = quote(note("look", path)), normalizePath = quote(note("look", path)),
    file.exists = quote(note("look", c(...))), file.info = quote(note("look", c(...))),
    file.remove = quote(note("write", c(...))), unlink = quote(note("write", x)),
    file.rename = quote(note("write", c(from, to))), file.copy = quote(note("look", c(from, to))),
    list.files = quote(note(if (recursive) "tree" else "list", path)),
    dir = quote(note(if (recursive) "tree" else "list", path)),
    list.dirs = quote(note(if (recursive) "tree" else "list", path)),
    Sys.glob = quote(note("glob", paths)), Sys.getenv = quote(note("variable", x)),
    url = quote(note("network", description)), socketConnection = quote(note("network", host)),
    system = quote(ran(parent.frame())), system2 = quote(ran(parent.frame())),
    pipe = quote(ran(parent.frame()))
  )
  for (name in names(hooks)) {
    hook <- hooks[[name]]
    hook[[1]] <- get(as.character(hook[[1]]))
    watched <- get(name, baseenv())
    body(watched) <- call("{", hook, body(watched))
    unlockBinding(name, baseenv())
    assign(name, watched, baseenv())
    lockBinding(name, baseenv())
  }

  # A value with only the attributes that Python reads. It stops for anything else.
  plain <- function(x) {
    if (is.null(x)) return(NULL)
    if (inherits(x, "POSIXlt")) x <- as.POSIXct(x)
    if (inherits(x, "difftime")) units(x) <- "secs"
    if (is.data.frame(x)) {
      columns <- lapply(unclass(x), plain)
      stopifnot(lengths(columns) == nrow(x), !vapply(x, is.data.frame, NA))
      labels <- attr(x, "row.names")
      if (!is.character(labels)) labels <- c(NA_integer_, -nrow(x))
      attributes(columns) <- list(names = names(x), class = "data.frame", row.names = labels)
      return(columns)
    }
    kept <- intersect(oldClass(x), c("ordered", "factor", "Date", "POSIXct", "difftime"))
    stopifnot(
      typeof(x) %in% c("logical", "integer", "double", "character", "raw", "list"),
      length(kept) > 0 || all(oldClass(x) %in% c("AsIs", "table", "ts", "glue", "character"))
    )
    parts <- list(
      names = if (length(dim(x)) < 2) names(x), dim = if (length(dim(x)) > 1) dim(x),
      levels = attr(x, "levels"), tzone = attr(x, "tzone"), class = if (length(kept)) kept
    )
    attributes(x) <- NULL
    if (is.list(x)) x <- lapply(x, plain)
    attributes(x) <- lapply(Filter(Negate(is.null), parts), as.vector)
    x
  }
  holds_a_frame <- function(x) is.data.frame(x) || (is.list(x) && any(vapply(x, holds_a_frame, NA)))
  shape <- function(x) {
    if (holds_a_frame(x)) "frame"
    else if (!is.null(dim(x))) "array"
    else if (is.null(x) || is.raw(x)) "scalar"
    else if (is.list(x) || length(x) != 1) "collection"
    else if (is.character(x)) "text"
    else "scalar"
  }
  variables <- function() {
    names <- ls(home)
    names <- names[!vapply(names, bindingIsActive, NA, home)]
    mget(names, home)
  }
  place <- function(...) paste0(folder, "/", ...)

  begin <- function(where) {
    is_watching <<- FALSE
    folder <<- where
    order <<- lapply(jsonlite::read_json(place("in-order.json")), unlist)
    shared <<- setdiff(shared, order$withheld)
    gone <- c(order$outdated, intersect(order$absent, shared))
    gone <- as.character(intersect(gone, ls(home, all.names = TRUE)))
    rm(list = gone, envir = home)
    disturbed <<- length(c(gone, order$given)) > 0
    for (index in seq_along(order$given)) {
      assign(order$given[index], readRDS(place("in-", index, ".rds")), home)
    }
    unlink(Sys.glob(place("in-*")))
    shared <<- union(setdiff(shared, gone), order$given)
    if (length(order$variables)) {
      shadowed <<- Sys.getenv(names(order$variables), NA, names = TRUE)
      do.call(Sys.setenv, as.list(order$variables))
    }
    before <<- variables()
    touched <<- new.env()
    is_watching <<- TRUE
    invisible()
  }

  end <- function(succeeded) {
    is_watching <<- FALSE
    if (length(order$variables)) {
      Sys.unsetenv(names(shadowed))
      if (!all(is.na(shadowed))) do.call(Sys.setenv, as.list(shadowed[!is.na(shadowed)]))
    }
    now <- if (succeeded) variables() else before
    is_written <- function(name) {
      !name %in% names(before) || (succeeded && name %in% order$sure) ||
        !identical(now[[name]], before[[name]]) ||
        (succeeded && name %in% order$read && inherits(now[[name]], "data.table"))  # By reference.
    }
    gone <- setdiff(names(before), names(now))
    passed <- shapes <- character()
    for (name in Filter(is_written, names(now))) {
      value <- tryCatch(error = function(error) NULL, {
        stopifnot(!grepl(".", name, fixed = TRUE), utils::object.size(now[[name]]) <= largest_bytes)
        list(plain(now[[name]]))
      })
      if (is.null(value)) {
        gone <- c(gone, name)
        next
      }
      passed <- c(passed, name)
      shapes <- c(shapes, shape(value[[1]]))
      saveRDS(value[[1]], place("out-", length(passed), ".rds"), version = 2, compress = FALSE)
    }
    shared <<- union(setdiff(shared, gone), passed)
    before <<- NULL
    touches <- unname(as.list(touched))
    touches <- touches[base::order(vapply(touches, `[[`, 0L, 1))]
    how <- vapply(touches, `[[`, "", 2)
    what <- vapply(touches, `[[`, "", 3)
    packages <- setdiff(loadedNamespaces(), reported)
    if (succeeded) reported <<- c(reported, packages)
    jsonlite::write_json(path = place("out-report.json"), list(
      names = passed, shapes = shapes, gone = as.character(gone), disturbed = disturbed,
      how = how[how != "variable"], paths = what[how != "variable"],
      variables = what[how == "variable"],
      own = paste0(c(tempdir(), R.home(), .libPaths(), folder), "/"),
      packages = file.path(find.package(as.character(packages), quiet = TRUE), "DESCRIPTION")
    ))
    invisible()
  }

  options(strata.bridge = list(begin = begin, end = end))
}))
