//! What the parsers of label selectors and of field selectors have in common.
//!
//! Both kinds of selector are *terms* with commas between them, such as the `app=db` and the
//! `!skip` of `app=db,!skip`. They differ in which commas end a term, and in what a term may say.

/// A term that cannot be parsed.
pub(super) struct BadTerm {
    pub(super) term: String,
    /// What is wrong, in words that follow the term in a message: "has no operator".
    pub(super) problem: &'static str,
}

/// Cuts `selector` into terms with `split`, and reads each term with `parse`. White space around a
/// term is ignored, and a blank selector has no terms.
pub(super) fn parse_terms<T>(
    selector: &str,
    split: fn(&str) -> Vec<&str>,
    parse: fn(&str) -> Result<T, &'static str>,
) -> Result<Vec<T>, BadTerm> {
    if selector.trim().is_empty() {
        return Ok(Vec::new());
    }
    let mut parsed = Vec::new();
    for term in split(selector) {
        let term = term.trim();
        parsed.push(parse(term).map_err(|problem| BadTerm { term: term.into(), problem })?);
    }
    Ok(parsed)
}
