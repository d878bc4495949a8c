//! Finds the name that a person probably meant, for the "did you mean" of error messages.

/// Two names whose Jaro-Winkler similarity, from 0 to 1, is above this count as a typo.
const TYPO_SIMILARITY: f64 = 0.8;

/// The candidate that is the fewest edits away from `typed`, however many edits that is.
pub fn nearest<'a>(typed: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let typed = typed.to_lowercase();
    candidates.into_iter().min_by_key(|candidate| strsim::damerau_levenshtein(&typed, candidate))
}

/// The nearest candidate, but only if `typed` is similar enough to be a typo for it.
pub fn nearest_if_close<'a>(
    typed: &str,
    candidates: impl IntoIterator<Item = &'a str>,
) -> Option<&'a str> {
    let candidate = nearest(typed, candidates)?;
    if strsim::jaro_winkler(typed, candidate) > TYPO_SIMILARITY { Some(candidate) } else { None }
}
