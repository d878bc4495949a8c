//! The channel between a test and its handlers.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
    time::Duration,
};

use operator_runtime::{
    extract::{Context, Extract, Needs},
    prelude::*,
};
use parking_lot::Mutex;

use crate::until_none_left;

const LINES_SHOWN: usize = 30;

/// Handlers note their calls here as lines, and a test steers its handlers by setting flags.
#[derive(Clone, Default)]
pub struct Journal(Arc<Mutex<Contents>>);

#[derive(Default)]
struct Contents {
    lines: Vec<String>,
    flags: HashSet<String>,
}

impl Journal {
    /// The journal of the test that has this namespace.
    pub(crate) fn of(namespace: &str) -> Self {
        static JOURNALS: Mutex<BTreeMap<String, Journal>> = Mutex::new(BTreeMap::new());
        JOURNALS.lock().entry(namespace.into()).or_default().clone()
    }

    pub fn note(&self, line: impl ToString) {
        self.0.lock().lines.push(line.to_string());
    }

    pub fn lines(&self) -> Vec<String> {
        self.0.lock().lines.clone()
    }

    pub fn starting_with(&self, prefix: &str) -> Vec<String> {
        self.0.lock().lines.iter().filter(|line| line.starts_with(prefix)).cloned().collect()
    }

    /// The number of lines that start with `prefix`.
    pub fn count(&self, prefix: &str) -> usize {
        self.0.lock().lines.iter().filter(|line| line.starts_with(prefix)).count()
    }

    /// Waits for a line that starts with `prefix`.
    pub async fn until(&self, prefix: &str) {
        self.until_count(prefix, 1).await;
    }

    /// Waits until at least `count` lines start with `prefix`.
    pub async fn until_count(&self, prefix: &str, count: usize) {
        let waited =
            until_none_left(prefix, async || count.saturating_sub(self.count(prefix))).await;
        if let Err(error) = waited {
            let lines = self.lines();
            let last_lines = &lines[lines.len().saturating_sub(LINES_SHOWN)..];
            panic!("{error}; the journal ends {last_lines:#?}");
        }
    }

    pub fn set(&self, flag: &str) {
        self.0.lock().flags.insert(flag.into());
    }

    pub fn clear(&self, flag: &str) {
        self.0.lock().flags.remove(flag);
    }

    pub fn is_set(&self, flag: &str) -> bool {
        self.0.lock().flags.contains(flag)
    }

    /// For a handler, which waits here until the test lets it go on. There is no time limit.
    pub async fn until_set(&self, flag: &str) {
        while !self.is_set(flag) {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    }
}

impl Extract for Journal {
    fn declare(needs: &mut Needs) {
        State::<Self>::declare(needs);
    }

    fn extract(context: &Context) -> Result<Self> {
        Ok((*State::<Self>::extract(context)?).clone())
    }
}
