//! What each further object costs. It goes step by step, since an average would hide growth behind
//! fixed costs.

use std::process::Command;

use anyhow::Result;

use super::{arena::Arena, figure, meter::Cost};

pub struct Growth {
    each: &'static str,
    last: (usize, Cost),
    steps: Vec<String>,
}

impl Growth {
    pub fn new(each: &'static str, idle: Cost) -> Self {
        Self { each, last: (0, idle), steps: Vec::new() }
    }

    /// Starts from what `command` costs in an arena with none of its objects.
    pub async fn from_idle(
        each: &'static str,
        arena: &mut Arena,
        command: &mut Command,
        watched: &[&str],
    ) -> Result<Self> {
        let mut entrant = arena.enter(command).await?;
        arena.until_watching(&mut entrant, watched).await?;
        Ok(Self::new(each, Cost::of(&entrant.process)?))
    }

    pub fn add(&mut self, objects: usize, cost: Cost) {
        let (fewer, before) = std::mem::replace(&mut self.last, (objects, cost));
        let [cpu, memory] = [(cost.cpu - before.cpu) * 1e6, (cost.peak - before.peak) * 1024.0]
            .map(|all| figure(all / (objects - fewer) as f64));
        self.steps.push(format!("{cpu} µs of CPU and {memory} KiB from {fewer} to {objects}"));
    }

    pub fn sentence(&self) -> String {
        format!("- Each {}: {}.\n", self.each, self.steps.join("; "))
    }
}
