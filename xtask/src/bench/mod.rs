//! Measures this SDK beside kube-rs and kopf. docs/performance.md has the method.

mod arena;
mod builds;
mod chart;
mod contention;
mod limits;
mod meter;
mod race;

use std::fs;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;

use crate::cargo;

const OBJECTS: usize = 20_000;

#[derive(clap::Args)]
pub struct Options {
    /// 2,000 objects and one round, instead of 20,000 and three
    #[arg(long)]
    quick: bool,
    /// Run only these parts
    #[arg(long, value_delimiter = ',')]
    part: Vec<Part>,
    /// Race only these contenders
    #[arg(long, value_delimiter = ',', conflicts_with = "write")]
    only: Vec<arena::Contender>,
    /// Put the figures and the chart into docs/
    #[arg(long, conflicts_with = "quick")]
    write: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Part {
    /// Binary sizes and clean build times; with --quick, only if named
    Builds,
    /// The same job for each contender
    Race,
    /// This SDK alone: growth, a relist, rest, unmatched Secrets, large objects, handovers; with --quick, only if named
    Limits,
    /// This SDK alone: one busy object and a distant server; with --quick, only if named
    Contention,
}

pub async fn run(options: Options) -> Result<()> {
    ensure!(cfg!(target_os = "linux"), "the benchmark reads /proc, so it needs Linux");
    let (objects, rounds) = if options.quick { (2_000, 1) } else { (OBJECTS, 3) };
    let all = if options.quick { &[Part::Race] } else { Part::value_variants() };
    let parts = if options.part.is_empty() { all } else { &options.part };
    ensure!(
        options.only.is_empty() || parts.contains(&Part::Race),
        "--only picks contenders for the race; add `race` to --part, or leave --only out"
    );
    for part in parts {
        let figures = match part {
            Part::Builds => builds::measure()?,
            Part::Limits => limits::measure(objects).await?,
            Part::Contention => contention::measure().await?,
            Part::Race => {
                let contenders =
                    if options.only.is_empty() { arena::Contender::value_variants() } else { &options.only };
                let results = race::run(contenders, objects, rounds).await?;
                if options.write {
                    fs::write(cargo::root().join("docs/performance.svg"), chart::draw(&results, objects))?;
                }
                let ratios = if options.quick {
                    format!(
                        "{objects} objects, one round. The published figures and the targets are for {OBJECTS}.\n"
                    )
                } else {
                    race::ratios(&results)
                };
                format!("{}\n\n{}\n{ratios}", meter::machine(), race::figures(&results))
            }
        };
        println!("\n{figures}");
        if options.write {
            write_block(&format!("{part:?}").to_lowercase(), &figures)?;
        }
    }
    Ok(())
}

/// Replaces what stands between two comments in the page.
fn write_block(name: &str, figures: &str) -> Result<()> {
    let file = cargo::root().join("docs/performance.md");
    let (page, begin, end) =
        (fs::read_to_string(&file)?, format!("<!-- {name} -->\n"), format!("<!-- /{name} -->"));
    let (before, rest) = page.split_once(&begin).with_context(|| format!("the page has no {begin}"))?;
    let (_, after) = rest.split_once(&end).with_context(|| format!("the page has no {end}"))?;
    Ok(fs::write(file, [before, &begin, figures, &end, after].concat())?)
}

/// A Markdown table whose first row is its header.
fn table(rows: &[Vec<String>]) -> String {
    let line = |cells: &Vec<String>| format!("| {} |\n", cells.join(" | "));
    let rule = format!("|{}\n", "---|".repeat(rows.first().map_or(0, Vec::len)));
    rows.iter().take(1).map(line).chain([rule]).chain(rows.iter().skip(1).map(line)).collect()
}

/// Three significant digits, and no fraction for a count.
fn figure(value: f64) -> String {
    let decimals =
        if value.fract() == 0.0 { 0.0 } else { (2.0 - value.abs().log10().floor()).clamp(0.0, 5.0) };
    format!("{value:.*}", decimals as usize)
}
