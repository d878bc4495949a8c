//! Measures this SDK beside kube-rs and kopf. docs/performance.md has the method.

mod application;
mod arena;
mod builds;
mod chart;
mod comparison;
mod contention;
mod explore;
mod flood;
mod growth;
mod large;
mod limits;
mod meter;
mod plan;
mod pods;
mod race;
mod references;

use std::{fs, num::NonZeroUsize, process::ExitCode};

use anyhow::{Context, Result, ensure};
use clap::{Parser, ValueEnum};
use xtask::cargo;

const OBJECTS: usize = 20_000;
const PAGE: &str = "docs/performance.md";

/// Measure this SDK beside kube-rs and kopf
#[derive(Parser)]
#[command(bin_name = "cargo xtask bench")]
struct Options {
    /// A tenth of the objects, one round instead of three, and only the first five parts
    #[arg(long)]
    quick: bool,
    /// How many rounds to take the median of
    #[arg(long, conflicts_with = "write")]
    rounds: Option<NonZeroUsize>,
    /// Run only these parts
    #[arg(long, value_delimiter = ',')]
    part: Vec<Part>,
    /// Race only these contenders
    #[arg(long, value_delimiter = ',', conflicts_with = "write")]
    only: Vec<arena::Contender>,
    /// Put the figures and the chart into docs/ and the README
    #[arg(long, conflicts_with = "quick")]
    write: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Part {
    /// Parents with three children each, a rollout and a restart
    Application,
    /// A cache and an index of every Pod
    Pods,
    /// A few referenced Secrets among many
    References,
    /// Objects of 1 MiB
    Large,
    /// One field copied to the status, also by kopf
    Race,
    /// A quiet namespace beside a flooded one
    Flood,
    /// One busy object and a distant server
    Contention,
    /// The command `plan`, for the application's parents
    Plan,
    /// The explore tests of the template and of the database example
    Explore,
    /// Growth, a relist, rest, unmatched Secrets and handovers
    Limits,
    /// Binary sizes and clean build times
    Builds,
}

/// How much a job does.
#[derive(Clone, Copy)]
struct Size {
    rounds: usize,
    divisor: usize,
}

impl Size {
    fn of(self, objects: usize) -> usize {
        objects / self.divisor
    }
}

#[tokio::main]
async fn main() -> ExitCode {
    xtask::exit_code(run(Options::parse()).await)
}

async fn run(options: Options) -> Result<()> {
    let (rounds, divisor) = if options.quick { (1, 10) } else { (3, 1) };
    let size = Size { rounds: options.rounds.map_or(rounds, NonZeroUsize::get), divisor };
    let all = if options.quick { &Part::value_variants()[..5] } else { Part::value_variants() };
    let parts = if options.part.is_empty() { all } else { &options.part };
    ensure!(
        options.only.is_empty() || parts.contains(&Part::Race),
        "--only picks contenders for the race; add `race` to --part, or leave --only out"
    );
    println!("{}", meter::machine());
    if options.write {
        write_block(PAGE, "machine", &(meter::machine() + "\n"))?;
    }
    for part in parts {
        let figures = match part {
            Part::Application => {
                let (comparison, growth) = application::measure(size).await?;
                if options.write {
                    let title =
                        format!("{} parents with three children each", application::PARENTS);
                    fs::write(
                        cargo::root().join("docs/performance.svg"),
                        chart::draw(&title, &comparison),
                    )?;
                    write_block("README.md", "application", &comparison.table(false))?;
                }
                format!("{}\n{growth}", comparison.table(true))
            }
            Part::Pods => pods::measure(size).await?,
            Part::References => references::measure(size).await?,
            Part::Large => large::measure(size).await?,
            Part::Race => {
                let contenders = if options.only.is_empty() {
                    arena::Contender::value_variants()
                } else {
                    &options.only
                };
                let results = race::run(contenders, size.of(OBJECTS), size.rounds).await?;
                format!("{}\n{}", race::figures(&results), race::ratios(&results))
            }
            Part::Flood => flood::measure().await?,
            Part::Contention => contention::measure().await?,
            Part::Plan => plan::measure(size).await?,
            Part::Explore => explore::measure()?,
            Part::Limits => limits::measure(size.of(OBJECTS)).await?,
            Part::Builds => builds::measure()?,
        };
        println!("\n{part:?}\n\n{figures}");
        if options.write {
            write_block(PAGE, &format!("{part:?}").to_lowercase(), &figures)?;
        }
    }
    Ok(())
}

/// Replaces what stands between two comments in a page.
fn write_block(file: &str, name: &str, figures: &str) -> Result<()> {
    let path = cargo::root().join(file);
    let (page, begin, end) =
        (fs::read_to_string(&path)?, format!("<!-- {name} -->\n"), format!("<!-- /{name} -->"));
    let (before, rest) =
        page.split_once(&begin).with_context(|| format!("{file} has no {begin}"))?;
    let (_, after) = rest.split_once(&end).with_context(|| format!("{file} has no {end}"))?;
    Ok(fs::write(path, [before, &begin, figures, &end, after].concat())?)
}

/// A Markdown table whose first row is its header.
fn table(rows: &[Vec<String>]) -> String {
    let line = |cells: &Vec<String>| format!("| {} |\n", cells.join(" | "));
    let rule = format!("|{}\n", "---|".repeat(rows.first().map_or(0, Vec::len)));
    rows.iter().take(1).map(line).chain([rule]).chain(rows.iter().skip(1).map(line)).collect()
}

/// Three significant digits, and no fraction for a count.
fn figure(value: f64) -> String {
    let decimals = if value.fract() == 0.0 {
        0.0
    } else {
        (2.0 - value.abs().log10().floor()).clamp(0.0, 5.0)
    };
    format!("{value:.*}", decimals as usize)
}
