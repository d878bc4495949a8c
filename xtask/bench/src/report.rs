//! Formats the benchmark's figures and tables, and for `--write` puts them into the docs.

use std::fs;

use anyhow::{Context, Result};
use xtask::cargo;

/// A Markdown table.
pub struct Table(String);

impl Table {
    pub fn new(header: &[&str]) -> Self {
        Self(format!("| {} |\n|{}\n", header.join(" | "), "---|".repeat(header.len())))
    }

    pub fn add_row(&mut self, cells: &[String]) {
        self.0 += &format!("| {} |\n", cells.join(" | "));
    }

    pub fn markdown(self) -> String {
        self.0
    }
}

/// Shows a whole number as it is, and any other number with at least three significant digits, up
/// to five decimals.
pub fn figure(value: f64) -> String {
    if value.fract() == 0.0 {
        return format!("{value:.0}");
    }
    // The magnitude is 2 for 123.4, which needs no decimals, and 0 for 1.234, which needs two.
    let magnitude = value.abs().log10().floor();
    let decimals = (2.0 - magnitude).clamp(0.0, 5.0) as usize;
    format!("{value:.decimals$}")
}

/// Replaces what stands between `<!-- NAME -->` and `<!-- /NAME -->` in a page of the workspace.
pub fn write_block(file: &str, name: &str, text: &str) -> Result<()> {
    let path = cargo::root().join(file);
    let page = fs::read_to_string(&path)?;
    let begin = format!("<!-- {name} -->\n");
    let end = format!("<!-- /{name} -->");
    let (before, rest) =
        page.split_once(&begin).with_context(|| format!("{file} has no {begin}"))?;
    let (_, after) = rest.split_once(&end).with_context(|| format!("{file} has no {end}"))?;
    Ok(fs::write(path, [before, &begin, text, &end, after].concat())?)
}
