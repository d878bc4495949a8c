//! Runs one object's handlers on a thread of their own, for `plan`.
//!
//! A handler may block its thread, for example with `std::thread::sleep`. An async timeout cannot
//! end such a call, and on a shared thread the call would stop the whole plan. So the thread sends
//! a heartbeat whenever its work yields, and the plan goes on without a thread that falls silent.

use std::time::Duration;

use tokio::{runtime::Handle, sync::mpsc, time::timeout};

use crate::{Error, worker::LONGEST_CALL};

const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);

pub(super) enum ThreadResult<T> {
    Finished(T),
    /// The work has not yielded for [`LONGEST_CALL`]. A thread cannot be killed, so the blocked
    /// thread may last until the process ends.
    Blocked,
}

/// What the thread tells the task that waits for it.
enum Message<T> {
    Heartbeat,
    Finished(T),
}

/// Runs `work` on a new thread, and waits until the work has finished or has blocked that thread
/// for too long. It is an error if the work panics.
pub(super) async fn on_own_thread<T: Send + 'static>(
    work: impl Future<Output = T> + Send + 'static,
) -> Result<ThreadResult<T>, Error> {
    let runtime = Handle::current();
    let (sender, mut receiver) = mpsc::channel(1);
    std::thread::Builder::new()
        .spawn(move || runtime.block_on(work_with_heartbeats(work, sender)))
        .map_err(|error| Error::io("start a thread", error))?;
    loop {
        match timeout(LONGEST_CALL, receiver.recv()).await {
            Ok(Some(Message::Heartbeat)) => {}
            Ok(Some(Message::Finished(output))) => return Ok(ThreadResult::Finished(output)),
            // The thread has dropped its sender without sending a result.
            Ok(None) => return Err(Error::setup("a pass has panicked")),
            Err(_elapsed) => return Ok(ThreadResult::Blocked),
        }
    }
}

/// Runs on the new thread, and sends heartbeats until `work` has finished. If `on_own_thread` has
/// stopped waiting, the next send fails and the work is abandoned.
async fn work_with_heartbeats<T>(work: impl Future<Output = T>, sender: mpsc::Sender<Message<T>>) {
    let mut work = Box::pin(work);
    loop {
        if let Ok(output) = timeout(HEARTBEAT_INTERVAL, &mut work).await {
            let _ = sender.send(Message::Finished(output)).await;
            return;
        }
        if sender.send(Message::Heartbeat).await.is_err() {
            return;
        }
    }
}
