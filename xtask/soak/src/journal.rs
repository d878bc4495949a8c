//! One file, to which the handlers of every replica append a line when a call begins and ends.
//!
//! The journal stands for the world outside the cluster, such as a cloud's API. It shows what the
//! handlers really did, whatever the operator has recorded.

use std::{fs::File, io::Write, path::Path, time::SystemTime};

use anyhow::Result;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Handler {
    Create,
    Update,
    Delete,
}

/// Which handlers a replica has. The update handler has another name in each release.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Release {
    First,
    Next,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Phase {
    /// The call has begun. Its effect on the world counts from now on, even if the call fails.
    Began,
    Succeeded,
    /// The call failed, or was cancelled.
    Failed,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Line {
    pub time: SystemTime,
    /// The process ID of the replica.
    pub process: u32,
    pub release: Release,
    pub handler: Handler,
    pub phase: Phase,
    /// The id that a create handler gets from the provider, or that another handler sees.
    pub id: Option<String>,
    // The remaining fields describe the Volume as the handler saw it.
    pub name: String,
    pub uid: String,
    pub generation: i64,
    pub size: u32,
}

/// Something that happened to a Volume, and that one handler must finish once.
///
/// A renamed update handler cannot always tell whether its old name has finished an edit, and in
/// doubt it runs. So an edit is a change for each release's update handler: each of the two may
/// finish it, and neither may finish it twice.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Change {
    Creation { uid: String },
    Update { uid: String, generation: i64, release: Release },
    Deletion { uid: String },
}

impl Line {
    /// The change that the handler was called for.
    pub fn change(&self) -> Change {
        let uid = self.uid.clone();
        match self.handler {
            Handler::Create => Change::Creation { uid },
            Handler::Update => {
                Change::Update { uid, generation: self.generation, release: self.release }
            }
            Handler::Delete => Change::Deletion { uid },
        }
    }
}

/// Appends the line with a single write, so that the lines of several replicas cannot mix.
pub fn append(mut file: &File, line: &Line) -> Result<()> {
    let text = serde_json::to_string(line)? + "\n";
    Ok(file.write_all(text.as_bytes())?)
}

/// All lines, from the earliest to the latest.
pub fn read(path: &Path) -> Result<Vec<Line>> {
    let mut lines: Vec<Line> = Vec::new();
    for text in std::fs::read_to_string(path)?.split_inclusive('\n') {
        // A replica may be in the middle of writing the last line.
        if text.ends_with('\n') {
            lines.push(serde_json::from_str(text)?);
        }
    }
    lines.sort_by_key(|line| line.time);
    Ok(lines)
}
