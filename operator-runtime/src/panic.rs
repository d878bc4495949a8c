//! Turns a panic in user code into an error.

use std::{
    any::Any,
    cell::{Cell, RefCell},
    ops::{Deref, DerefMut},
    panic::{AssertUnwindSafe, catch_unwind},
    task::Poll,
};

use futures::{FutureExt, future::BoxFuture};

thread_local! {
    static CATCHING: Cell<bool> = const { Cell::new(false) };
    static PLACE: RefCell<Option<String>> = const { RefCell::new(None) };
}

/// Keeps caught panics off stderr, where secrets in their text would not be redacted.
pub(crate) fn install_hook() {
    let previous = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        if CATCHING.get() && cfg!(panic = "unwind") {
            PLACE.set(
                panic.location().map(|place| format!(" at {}:{}", place.file(), place.line())),
            );
        } else {
            previous(panic);
        }
    }));
}

pub(crate) fn catch<T>(call: impl FnOnce() -> T) -> Result<T, String> {
    unwind(call).map_err(|payload| {
        let message = format!("panicked{}: {}", PLACE.take().unwrap_or_default(), text(&*payload));
        // `panic_any` can throw a value of the user's.
        drop(Isolated::new(payload));
        message
    })
}

/// Also covers the destructors that run when `future` is cancelled.
pub(crate) async fn catch_async<T>(future: BoxFuture<'_, T>) -> Result<T, String> {
    let mut future = Isolated::new(future);
    std::future::poll_fn(|context| match catch(|| future.poll_unpin(context)) {
        Ok(poll) => poll.map(Ok),
        Err(panic) => Poll::Ready(Err(panic)),
    })
    .await
}

/// Holds a value of the user's, and turns a panic in its destructor into a warning.
#[derive(Clone)]
pub(crate) struct Isolated<T>(Option<T>);

impl<T> Isolated<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(Some(value))
    }
}

impl<T> Deref for Isolated<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("only `drop` takes the value")
    }
}

impl<T> DerefMut for Isolated<T> {
    fn deref_mut(&mut self) -> &mut T {
        self.0.as_mut().expect("only `drop` takes the value")
    }
}

impl<T> Drop for Isolated<T> {
    fn drop(&mut self) {
        if let Err(payload) = unwind(|| drop(self.0.take())) {
            // The message is left out, since we do not know here which secrets it could hold.
            tracing::warn!("a destructor panicked{}", PLACE.take().unwrap_or_default());
            if !payload.is::<String>() {
                // The payload's own destructor could panic too, and so on without end.
                std::mem::forget(payload);
            }
        }
    }
}

fn unwind<T>(call: impl FnOnce() -> T) -> std::thread::Result<T> {
    let outer = CATCHING.replace(true);
    let result = catch_unwind(AssertUnwindSafe(call));
    CATCHING.set(outer);
    result
}

fn text(payload: &(dyn Any + Send)) -> &str {
    let formatted = payload.downcast_ref::<String>().map(String::as_str);
    payload.downcast_ref::<&str>().copied().or(formatted).unwrap_or("no message")
}
