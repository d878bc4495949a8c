//! Runs an object's pass on a thread of its own, so that a handler that blocks its thread holds up
//! no other.

use std::time::Duration;

use tokio::{runtime::Handle, sync::mpsc, time::timeout};

use crate::{Error, worker::LONGEST_CALL};

const HEARTBEAT: Duration = Duration::from_secs(1);

/// `None` if `work` has not yielded for [`LONGEST_CALL`]. Its thread then lasts until the process
/// ends.
pub(super) async fn on_own_thread<T: Send + 'static>(
    work: impl Future<Output = T> + Send + 'static,
) -> Result<Option<T>, Error> {
    let (runtime, (sender, mut receiver)) = (Handle::current(), mpsc::channel(1));
    let report = async move {
        let mut work = Box::pin(work);
        loop {
            let output = timeout(HEARTBEAT, &mut work).await.ok();
            let is_done = output.is_some();
            if sender.send(output).await.is_err() || is_done {
                return;
            }
        }
    };
    let spawned = std::thread::Builder::new().spawn(move || runtime.block_on(report));
    spawned.map_err(|error| Error::io("start a thread", error))?;
    loop {
        match timeout(LONGEST_CALL, receiver.recv()).await {
            Ok(Some(None)) => {}
            Ok(Some(output)) => return Ok(output),
            Ok(None) => return Err(Error::setup("a pass has panicked")),
            Err(_) => return Ok(None),
        }
    }
}
