//! One file that every replica's handlers append to. It stands for the world outside the cluster.

use std::{fs::File, io::Write, path::Path, time::SystemTime};

use anyhow::Result;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Handler {
    Create,
    Update,
    Delete,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Phase {
    /// The effect has happened, whatever follows.
    Began,
    Succeeded,
    /// It failed, or was cancelled.
    Ended,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Line {
    pub time: SystemTime,
    pub process: u32,
    pub handler: Handler,
    pub phase: Phase,
    pub name: String,
    pub uid: String,
    pub generation: i64,
    pub size: u32,
}

/// A change that a handler runs for once: by UID, and for an update by generation.
pub type Change = (String, Handler, Option<i64>);

impl Line {
    pub fn change(&self) -> Change {
        (
            self.uid.clone(),
            self.handler,
            (self.handler == Handler::Update).then_some(self.generation),
        )
    }
}

/// One write, which the kernel appends whole.
pub fn append(mut file: &File, line: &Line) -> Result<()> {
    Ok(file.write_all(format!("{}\n", serde_json::to_string(line)?).as_bytes())?)
}

/// In the order of time.
pub fn read(path: &Path) -> Result<Vec<Line>> {
    let text = std::fs::read_to_string(path)?;
    let whole = text.split_inclusive('\n').filter(|line| line.ends_with('\n'));
    let mut lines = whole.map(serde_json::from_str).collect::<Result<Vec<Line>, _>>()?;
    lines.sort_by_key(|line| line.time);
    Ok(lines)
}
