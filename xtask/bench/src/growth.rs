//! The CPU and memory that each further object costs an operator. The benchmark runs the operator
//! with more and more objects, and divides each rise in cost by the rise in objects.
//!
//! An average over all objects would include the fixed costs, and those could hide a cost per
//! object that rises with the count.

use super::{meter::Cost, report::figure};

pub struct Growth {
    /// What is counted, such as "parent".
    unit: &'static str,
    last_count: usize,
    last_cost: Cost,
    /// A phrase for each step from one count to the next.
    steps: Vec<String>,
}

impl Growth {
    /// `idle` is the cost with no objects.
    pub fn new(unit: &'static str, idle: Cost) -> Self {
        Self { unit, last_count: 0, last_cost: idle, steps: Vec::new() }
    }

    /// Adds the cost of a run with `count` objects, which is more than the run before had.
    pub fn add(&mut self, count: usize, cost: Cost) {
        let further = (count - self.last_count) as f64;
        let micros = figure((cost.cpu_seconds - self.last_cost.cpu_seconds) * 1e6 / further);
        let kib = figure((cost.peak_mib - self.last_cost.peak_mib) * 1024.0 / further);
        let from = self.last_count;
        self.steps.push(format!("{micros} µs of CPU and {kib} KiB from {from} to {count}"));
        self.last_count = count;
        self.last_cost = cost;
    }

    /// An item of a Markdown list.
    pub fn sentence(&self) -> String {
        format!("- Each {}: {}.\n", self.unit, self.steps.join("; "))
    }
}
