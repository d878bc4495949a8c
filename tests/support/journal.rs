use std::{collections::HashSet, sync::Arc};

use operator_runtime::{
    extract::{Context, Extract, Needs},
    prelude::*,
};
use operator_testkit::until;
use parking_lot::Mutex;

/// Handlers note their calls here, and tests steer them with flags.
#[derive(Clone, Default)]
pub struct Journal(Arc<Mutex<(Vec<String>, HashSet<String>)>>);

impl Journal {
    pub fn note(&self, line: impl ToString) {
        self.0.lock().0.push(line.to_string());
    }

    pub fn lines(&self) -> Vec<String> {
        self.0.lock().0.clone()
    }

    pub fn starting_with(&self, prefix: &str) -> Vec<String> {
        self.0.lock().0.iter().filter(|line| line.starts_with(prefix)).cloned().collect()
    }

    pub fn count(&self, prefix: &str) -> usize {
        self.0.lock().0.iter().filter(|line| line.starts_with(prefix)).count()
    }

    pub async fn until(&self, prefix: &str) {
        self.until_count(prefix, 1).await;
    }

    pub async fn until_count(&self, prefix: &str, count: usize) {
        let reached = until(prefix, async || (self.count(prefix) >= count).then_some(())).await;
        reached.unwrap_or_else(|error| {
            panic!(
                "{error} ({count} times); the journal ends {:#?}",
                self.lines().iter().rev().take(30).rev().collect::<Vec<_>>()
            )
        });
    }

    pub fn set(&self, flag: &str) {
        self.0.lock().1.insert(flag.into());
    }

    pub fn clear(&self, flag: &str) {
        self.0.lock().1.remove(flag);
    }

    pub fn is_set(&self, flag: &str) -> bool {
        self.0.lock().1.contains(flag)
    }

    pub async fn until_set(&self, flag: &str) {
        while !self.is_set(flag) {
            tokio::time::sleep(std::time::Duration::from_millis(5)).await;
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
