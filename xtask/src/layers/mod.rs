//! `cargo xtask layers`: checks three rules on the source, without compiling it.
//!
//! - In the runtime and in core, a module imports only from lower layers.
//! - No crate has an import circle.
//! - In core, only `client/` does I/O.
//!
//! The layers are read from the tables in docs/architecture.md, so that the page cannot go stale.

mod circles;
mod io;
mod modules;
mod source;
mod table;

use std::fs;

use anyhow::{Context, Result, ensure};

use self::{modules::Modules, table::Table};
use crate::cargo;

const PAGE: &str = "docs/architecture.md";
const CORE: &str = "operator-core/src";
/// The crates that have layers, each with the heading of its table.
const LAYERED_CRATES: [(&str, &str); 2] =
    [("operator-runtime/src", "### The runtime"), (CORE, "### Core")];
/// The crates that have no layers, and are checked only for circles.
const OTHER_CRATES: [&str; 6] = [
    "operator-macros/src",
    "operator-testkit/src",
    "tests/support",
    "xtask/src",
    "xtask/bench/src",
    "xtask/soak/src",
];

pub fn run() -> Result<()> {
    let page = fs::read_to_string(cargo::root().join(PAGE))?;
    let mut problems = Vec::new();
    for (folder, heading) in LAYERED_CRATES {
        let modules = Modules::read(folder)?;
        let table = Table::parse(&page, heading).with_context(|| format!("cannot use {PAGE}"))?;
        problems.extend(table.problems(&modules));
        problems.extend(circles::problems(&modules, &table));
        if folder == CORE {
            problems.extend(io::problems(&modules));
        }
    }
    for folder in OTHER_CRATES {
        problems.extend(circles::problems(&Modules::read(folder)?, &Table::default()));
    }
    ensure!(problems.is_empty(), "see \"Layers\" in {PAGE}:\n{}", problems.join("\n"));
    Ok(())
}
