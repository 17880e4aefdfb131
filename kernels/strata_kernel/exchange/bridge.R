# Runs once in an R kernel. `begin` binds what Python cells made, and `end` reports what a cell
# made and which files it touched. Nothing of this is in the global environment.
invisible(local(envir = new.env(parent = baseenv()), {
  globals <- globalenv()
  largest_bytes <- 2^30
  shared <- character()    # Names that Python cells know too.
  reported <- character()  # Packages that the server has been told of.
  # `before` and `shadowed` are the variables and environment variables as the cell found them.
  folder <- request <- before <- shadowed <- disturbed <- NULL
  is_watching <- FALSE
  accesses <- NULL  # The running cell's accesses, each a list of its position, kind and path.

  record <- function(how, paths) {
    if (!is_watching || !is.character(paths)) return()
    is_watching <<- FALSE
    on.exit(is_watching <<- TRUE)
    for (path in paths[!is.na(paths) & nzchar(paths) & nchar(paths, "bytes") < 4000]) {
      kind <- if (grepl("^(https?|ftps?)://", path, useBytes = TRUE)) "network" else how
      if (!kind %in% c("variable", "command", "network")) {
        path <- path.expand(sub("^file://", "", path))
        if (!startsWith(path, "/")) path <- paste(getwd(), path, sep = "/")
      }
      key <- paste(kind, path)
      if (is.null(accesses[[key]])) accesses[[key]] <- list(length(accesses), kind, path)
    }
  }
  on_open <- function(description, open) {
    how <- c(r = "read", w = "write", a = "append")[substr(open[1], 1, 1)]
    record(if (is.na(how)) "look" else unname(how), description)
  }
  on_run <- function(caller) if (identical(topenv(caller), globals)) record("command", "command")

  # Each hook is a call, which goes at the start of that function of base R.
  hooks <- list(
    file = quote(on_open(description, open)), gzfile = quote(on_open(description, open)),
    bzfile = quote(on_open(description, open)), xzfile = quote(on_open(description, open)),
    unz = quote(on_open(description, "r")),
    # Packages that read files natively call one of these first.
    path.expand = quote(record("look", path)), normalizePath = quote(record("look", path)),
    file.exists = quote(record("look", c(...))), file.info = quote(record("look", c(...))),
    file.remove = quote(record("write", c(...))), unlink = quote(record("write", x)),
    file.rename = quote(record("write", c(from, to))),
    file.copy = quote(record("look", c(from, to))),
    list.files = quote(record(if (recursive) "tree" else "list", path)),
    dir = quote(record(if (recursive) "tree" else "list", path)),
    list.dirs = quote(record(if (recursive) "tree" else "list", path)),
    Sys.glob = quote(record("glob", paths)), Sys.getenv = quote(record("variable", x)),
    url = quote(record("network", description)), socketConnection = quote(record("network", host)),
    system = quote(on_run(parent.frame())), system2 = quote(on_run(parent.frame())),
    pipe = quote(on_run(parent.frame()))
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
  portable <- function(x) {
    if (is.null(x)) return(NULL)
    if (inherits(x, "POSIXlt")) x <- as.POSIXct(x)
    if (inherits(x, "difftime")) units(x) <- "secs"
    if (is.data.frame(x)) {
      columns <- lapply(unclass(x), portable)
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
    if (is.list(x)) x <- lapply(x, portable)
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
    names <- ls(globals)
    names <- names[!vapply(names, bindingIsActive, NA, globals)]
    mget(names, globals)
  }
  in_dir <- function(...) paste0(folder, "/", ...)

  begin <- function(where) {
    is_watching <<- FALSE
    folder <<- where
    request <<- lapply(jsonlite::read_json(in_dir("in-order.json")), unlist)
    shared <<- setdiff(shared, request$withheld)
    gone <- c(request$outdated, intersect(request$absent, shared))
    gone <- as.character(intersect(gone, ls(globals, all.names = TRUE)))
    rm(list = gone, envir = globals)
    disturbed <<- length(c(gone, request$given)) > 0
    for (index in seq_along(request$given)) {
      assign(request$given[index], readRDS(in_dir("in-", index, ".rds")), globals)
    }
    unlink(Sys.glob(in_dir("in-*")))
    shared <<- union(setdiff(shared, gone), request$given)
    if (length(request$variables)) {
      shadowed <<- Sys.getenv(names(request$variables), NA, names = TRUE)
      do.call(Sys.setenv, as.list(request$variables))
    }
    before <<- variables()
    accesses <<- new.env()
    is_watching <<- TRUE
    invisible()
  }

  end <- function(succeeded) {
    is_watching <<- FALSE
    if (length(request$variables)) {
      Sys.unsetenv(names(shadowed))
      if (!all(is.na(shadowed))) do.call(Sys.setenv, as.list(shadowed[!is.na(shadowed)]))
    }
    now <- if (succeeded) variables() else before
    is_written <- function(name) {
      !name %in% names(before) || (succeeded && name %in% request$sure) ||
        !identical(now[[name]], before[[name]]) ||
        # A data.table changes by reference, which `identical` cannot see.
        (succeeded && name %in% request$read && inherits(now[[name]], "data.table"))
    }
    gone <- setdiff(names(before), names(now))
    passed <- shapes <- character()
    for (name in Filter(is_written, names(now))) {
      value <- tryCatch(error = function(error) NULL, {
        stopifnot(!grepl(".", name, fixed = TRUE), utils::object.size(now[[name]]) <= largest_bytes)
        list(portable(now[[name]]))
      })
      if (is.null(value)) {
        gone <- c(gone, name)
        next
      }
      passed <- c(passed, name)
      shapes <- c(shapes, shape(value[[1]]))
      saveRDS(value[[1]], in_dir("out-", length(passed), ".rds"), version = 2, compress = FALSE)
    }
    shared <<- union(setdiff(shared, gone), passed)
    before <<- NULL
    ordered <- unname(as.list(accesses))
    ordered <- ordered[order(vapply(ordered, `[[`, 0L, 1))]
    how <- vapply(ordered, `[[`, "", 2)
    what <- vapply(ordered, `[[`, "", 3)
    packages <- setdiff(loadedNamespaces(), reported)
    if (succeeded) reported <<- c(reported, packages)
    jsonlite::write_json(path = in_dir("out-report.json"), list(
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
