//! The manual holds together.

use std::{
    fs,
    path::{Path, PathBuf},
};

use operator_tests::root;

fn pages_in(folder: &Path) -> Vec<(PathBuf, String)> {
    let files = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let pages = files.filter(|file| file.extension().is_some_and(|extension| extension == "md"));
    pages.map(|page| (page.clone(), fs::read_to_string(page).unwrap())).collect()
}

/// The anchor that GitHub gives each heading.
fn anchors(page: &str) -> Vec<String> {
    let headings = page
        .lines()
        .filter_map(|line| line.strip_prefix('#')?.trim_start_matches('#').strip_prefix(' '));
    let is_kept = |c: &char| c.is_alphanumeric() || "-_".contains(*c);
    headings
        .map(|heading| heading.to_lowercase().replace(' ', "-").chars().filter(is_kept).collect())
        .collect()
}

#[test]
fn each_link_leads_to_a_file_and_a_heading() {
    let (mut broken, mut checked) = (Vec::new(), 0);
    for (page, text) in [pages_in(root()), pages_in(&root().join("docs"))].concat() {
        let links = text.split("](").skip(1).map(|rest| rest.split(')').next().unwrap());
        for link in links.filter(|link| !link.starts_with("https://")) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let file =
                if file.is_empty() { page.clone() } else { page.parent().unwrap().join(file) };
            let has_anchor =
                || anchors(&fs::read_to_string(&file).unwrap()).iter().any(|it| it == anchor);
            if !file.exists() || !(anchor.is_empty() || has_anchor()) {
                broken.push(format!("{}: {link}", page.display()));
            }
            checked += 1;
        }
    }
    assert!(checked > 200 && broken.is_empty(), "{broken:#?}");
}

#[test]
fn each_page_is_in_the_readme_and_has_its_code_compiled_with_no_hidden_line() {
    let (readme, doc_tests) = (include_str!("../README.md"), include_str!("support/docs.rs"));
    for (page, text) in pages_in(&root().join("docs")) {
        let name = format!("docs/{}", page.file_name().unwrap().display());
        assert!(readme.contains(&format!("]({name})")), "the README does not list {name}");
        for block in text.split("```rust").skip(1).map(|rest| rest.split("```").next().unwrap()) {
            assert!(doc_tests.contains(&name), "tests/support/docs.rs lacks {name}");
            // rustdoc hides such a line, and GitHub shows it.
            assert!(
                !block.lines().any(|line| line.trim_start().starts_with("# ")),
                "{name}:{block}"
            );
        }
    }
}
