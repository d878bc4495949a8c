//! A client that keeps editing while a test upsets the operator.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
    time::Duration,
};

use operator_testkit::{Error, until_within};
use tokio::task::JoinHandle;

use super::PATIENCE;

const PAUSE: Duration = Duration::from_millis(150);

pub struct EditStream {
    rounds: Arc<AtomicUsize>,
    is_stopping: Arc<AtomicBool>,
    task: JoinHandle<()>,
}

impl EditStream {
    /// Calls `edit` with 0, 1, 2 and so on. It tries nothing twice: a refusal fails the test.
    pub fn start<F>(edit: impl Fn(usize) -> F + Send + 'static) -> Self
    where
        F: Future<Output = Result<(), Error>> + Send,
    {
        let rounds = Arc::new(AtomicUsize::new(0));
        let is_stopping = Arc::new(AtomicBool::new(false));
        let (counted, stops) = (rounds.clone(), is_stopping.clone());
        let task = tokio::spawn(async move {
            while !stops.load(Ordering::SeqCst) {
                edit(counted.load(Ordering::SeqCst)).await.expect("an edit is refused");
                counted.fetch_add(1, Ordering::SeqCst);
                tokio::time::sleep(PAUSE).await;
            }
        });
        Self { rounds, is_stopping, task }
    }

    /// Waits for a few more rounds after `step`, and returns how many there have been.
    pub async fn go_on_after(&self, step: &str) -> usize {
        let wanted = self.rounds.load(Ordering::SeqCst) + 5;
        let has_edited = async || {
            assert!(!self.task.is_finished(), "an edit is refused at: {step}");
            (self.rounds.load(Ordering::SeqCst) >= wanted).then_some(wanted)
        };
        until_within(PATIENCE, "further edits", has_edited).await.unwrap()
    }

    /// Returns how many rounds there have been.
    pub async fn stop(self) -> usize {
        self.is_stopping.store(true, Ordering::SeqCst);
        self.task.await.unwrap();
        self.rounds.load(Ordering::SeqCst)
    }
}
