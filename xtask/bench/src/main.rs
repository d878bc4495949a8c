//! Measures this SDK beside kube-rs and kopf. docs/performance.md has the method.
//!
//! The benchmark has *parts*, each in a module with a function `measure`. A part sets up an
//! [`Arena`](arena::Arena), which is a control plane with objects in it, and runs *contenders*
//! against it. The contenders are the programs in the workspace's bench/ folder.

mod application;
mod arena;
mod builds;
mod chart;
mod comparison;
mod contender;
mod contention;
mod explore;
mod flood;
mod growth;
mod large;
mod limits;
mod meter;
mod plain_client;
mod plan;
mod pods;
mod race;
mod references;
mod report;
mod things;
mod waiting;

use std::{fs, num::NonZeroUsize, process::ExitCode};

use anyhow::{Result, ensure};
use clap::{Parser, ValueEnum};
use xtask::cargo;

use self::{contender::Contender, report::write_block};

/// How many objects the parts `race` and `limits` are measured with.
const OBJECTS: usize = 20_000;
/// How many parts `--quick` runs, from the first on.
const QUICK_PARTS: usize = 5;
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
    only: Vec<Contender>,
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
    /// Parents whose restarts wait for a turn, beside parents at rest
    Waiting,
    /// The explore tests of the template and of the database example
    Explore,
    /// Growth, a relist, rest, unmatched Secrets and handovers
    Limits,
    /// Binary sizes and clean build times
    Builds,
}

/// How much work a part does.
#[derive(Clone, Copy)]
struct Size {
    /// How many times each measurement is repeated.
    rounds: usize,
    /// What each count of objects is divided by.
    divisor: usize,
}

impl Size {
    /// How many objects to use where a full run uses `objects`.
    fn scale(self, objects: usize) -> usize {
        objects / self.divisor
    }
}

impl Options {
    fn size(&self) -> Size {
        let mut size = Size { rounds: 3, divisor: 1 };
        if self.quick {
            size = Size { rounds: 1, divisor: 10 };
        }
        if let Some(rounds) = self.rounds {
            size.rounds = rounds.get();
        }
        size
    }

    fn parts(&self) -> &[Part] {
        if !self.part.is_empty() {
            &self.part
        } else if self.quick {
            &Part::value_variants()[..QUICK_PARTS]
        } else {
            Part::value_variants()
        }
    }

    fn contenders(&self) -> &[Contender] {
        if self.only.is_empty() { Contender::value_variants() } else { &self.only }
    }
}

#[tokio::main]
async fn main() -> ExitCode {
    xtask::exit_code(run(Options::parse()).await)
}

async fn run(options: Options) -> Result<()> {
    ensure!(
        options.only.is_empty() || options.parts().contains(&Part::Race),
        "--only picks contenders for the race; add `race` to --part, or leave --only out"
    );
    let machine = meter::machine()?;
    println!("{machine}");
    if options.write {
        write_block(PAGE, "machine", &format!("{machine}\n"))?;
    }
    for &part in options.parts() {
        let figures = measure(part, &options).await?;
        println!("\n{part:?}\n\n{figures}");
        if options.write {
            write_block(PAGE, &format!("{part:?}").to_lowercase(), &figures)?;
        }
    }
    Ok(())
}

/// Runs one part, and returns its figures as Markdown.
async fn measure(part: Part, options: &Options) -> Result<String> {
    let size = options.size();
    match part {
        Part::Application => measure_application(options).await,
        Part::Pods => pods::measure(size).await,
        Part::References => references::measure(size).await,
        Part::Large => large::measure(size).await,
        Part::Race => race::measure(options.contenders(), size.scale(OBJECTS), size.rounds).await,
        Part::Flood => flood::measure().await,
        Part::Contention => contention::measure().await,
        Part::Plan => plan::measure(size).await,
        Part::Waiting => waiting::measure(size).await,
        Part::Explore => explore::measure(),
        Part::Limits => limits::measure(size.scale(OBJECTS)).await,
        Part::Builds => builds::measure(),
    }
}

/// The application's figures are the headline, so `--write` also puts them into the chart and the
/// README.
async fn measure_application(options: &Options) -> Result<String> {
    let (comparison, growth) = application::measure(options.size()).await?;
    if options.write {
        let title = format!("{} parents with three children each", application::PARENTS);
        fs::write(cargo::root().join("docs/performance.svg"), chart::draw(&title, &comparison))?;
        write_block("README.md", "application", &comparison.table())?;
    }
    Ok(format!("{}\n{growth}", comparison.table_with_ratios()))
}
