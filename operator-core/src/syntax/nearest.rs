//! "Did you mean" for names that a person typed.

/// The candidate that is closest to `typed`, however far that is.
pub fn nearest<'a>(typed: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let typed = typed.to_lowercase();
    candidates.into_iter().min_by_key(|candidate| strsim::damerau_levenshtein(&typed, candidate))
}

/// The candidate that `typed` is probably a typo for.
pub fn likely<'a>(typed: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    nearest(typed, candidates).filter(|candidate| strsim::jaro_winkler(typed, candidate) > 0.8)
}
