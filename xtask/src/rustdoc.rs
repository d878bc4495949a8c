//! Reads a crate's public items from the HTML that rustdoc wrote for it.
//!
//! `cargo xtask api` lists these items in public-api.txt. The HTML is used because its pages show
//! re-exports as users see them, and because rustdoc's JSON needs a nightly compiler.

use std::{fs, path::Path};

use anyhow::{Context, Result};

/// One line for each declaration, field, method and trait implementation. `folder` holds the
/// crate's pages.
pub fn public_items(folder: &Path, crate_name: &str) -> Result<Vec<String>> {
    let mut lines = Vec::new();
    if folder.join("prelude").is_dir() {
        let prelude = read_page(folder, "prelude/index.html")?;
        for path in between(&prelude, "<code>pub use ", ";</code>") {
            lines.push(format!("{crate_name}::prelude: {}", to_text(path)));
        }
    }
    let index = read_page(folder, "all.html")?;
    for link in between(&index, "<li><a href=\"", "</a>") {
        if link.starts_with('#') {
            // This link leads to a section of the index, and not to an item.
            continue;
        }
        let (file, name) = link.split_once("\">").context("rustdoc's list of items has changed")?;
        let item = format!("{crate_name}::{}", to_text(name));
        if name.starts_with("prelude::") {
            // The prelude takes this item from another crate, which decides its members.
            lines.push(format!("{item}: is there"));
            continue;
        }
        for signature in signatures(&read_page(folder, file)?) {
            lines.push(format!("{item}: {signature}"));
        }
    }
    Ok(lines)
}

fn read_page(folder: &Path, file: &str) -> Result<String> {
    fs::read_to_string(folder.join(file)).with_context(|| format!("rustdoc wrote no {file}"))
}

/// What the page of one item declares.
///
/// A page has these sections, in this order: the declaration with its fields and methods, methods
/// from `Deref`, trait implementations, auto traits, and blanket implementations.
fn signatures(page: &str) -> Vec<String> {
    let page = before(page, "id=\"blanket-implementations\"");
    let (own_sections, auto_traits) =
        page.split_once("id=\"synthetic-implementations\"").unwrap_or((page, ""));
    // The type's own fields and methods, without those from `Deref` and from traits.
    let inherent =
        before(before(own_sections, "id=\"deref-methods"), "id=\"trait-implementations\"");

    let mut signatures = Vec::new();
    for declaration in between(own_sections, "<pre class=\"rust item-decl\">", "</pre>") {
        if to_text(declaration).contains("#[non_exhaustive]") {
            // Such a type may gain members, and each member has a line of its own.
            signatures.push(to_text(before(declaration, " {")));
        } else {
            signatures.push(to_text(declaration));
        }
    }
    let fields = between(inherent, "class=\"structfield section-header\">", "</code>");
    let methods = between(inherent, "<h4 class=\"code-header\">", "</h4>");
    let impls_and_variants = between(own_sections, "<h3 class=\"code-header\">", "</h3>");
    signatures.extend(fields.chain(methods).chain(impls_and_variants).map(to_text));
    // Of the auto traits, only `Send` and `Sync` count as part of the surface.
    for header in between(auto_traits, "<h3 class=\"code-header\">", "</h3>").map(to_text) {
        if header.contains(" Send for") || header.contains(" Sync for") {
            signatures.push(header);
        }
    }
    signatures
}

/// Each piece of `text` that stands between a `begin` and the next `end`.
pub fn between<'a>(text: &'a str, begin: &'a str, end: &'a str) -> impl Iterator<Item = &'a str> {
    text.split(begin).skip(1).filter_map(move |rest| Some(rest.split_once(end)?.0))
}

/// `text` up to the first `marker`, or all of `text` if it has no marker.
pub fn before<'a>(text: &'a str, marker: &str) -> &'a str {
    text.split_once(marker).map_or(text, |(start, _)| start)
}

/// Turns HTML into one line of text.
fn to_text(html: &str) -> String {
    // A `where` clause is in a <div>, with no space before it.
    let html = html.replace("<div", " <div");
    let mut text = before(&html, "<").to_owned();
    for tag_and_text in html.split('<').skip(1) {
        if let Some((_tag, after_tag)) = tag_and_text.split_once('>') {
            text.push_str(after_tag);
        }
    }
    let entities = [("&lt;", "<"), ("&gt;", ">"), ("&#39;", "'"), ("&quot;", "\""), ("&amp;", "&")];
    for (entity, character) in entities {
        text = text.replace(entity, character);
    }
    // This sign is rustdoc's button for a type's notable traits.
    let text = text.replace(" ⓘ", "");
    let one_line = text.split_whitespace().collect::<Vec<_>>().join(" ");
    // rustdoc shows a long list of parameters with one line for each, and a trailing comma. Make
    // such a list read like a short list.
    one_line.replace("( ", "(").replace(", )", ")")
}
