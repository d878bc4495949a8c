//! Turns a panic in user code into an error.
//!
//! One handler's panic must not take down a worker that serves other objects. User code runs in
//! more places than handlers: in `Deserialize`, `Display`, `Hash` and `Drop` too. Wrap a call in
//! [`catch`], and a value of the user's in [`Isolated`].

use std::{
    any::Any,
    cell::{Cell, RefCell},
    ops::{Deref, DerefMut},
    panic::{AssertUnwindSafe, catch_unwind},
    task::Poll,
};

use futures::{FutureExt, future::BoxFuture};

thread_local! {
    /// Whether this thread is running user code whose panic will be caught.
    static IS_CATCHING: Cell<bool> = const { Cell::new(false) };
    /// Where the last caught panic happened, as ` at file:line`. Rust gives the location only to
    /// the panic hook, so the hook leaves it here for the code that catches the panic.
    static PANIC_LOCATION: RefCell<Option<String>> = const { RefCell::new(None) };
}

/// Installs a process-wide panic hook. `Operator::cli` calls this function at its start.
///
/// The hook keeps caught panics off stderr, where secrets in their text would not be redacted. Any
/// other panic goes to the hook that was installed before.
pub(crate) fn install_hook() {
    let previous = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        // With `panic = "abort"` no panic can be caught, so the previous hook must print it.
        if IS_CATCHING.get() && cfg!(panic = "unwind") {
            PANIC_LOCATION.set(
                panic.location().map(|place| format!(" at {}:{}", place.file(), place.line())),
            );
        } else {
            previous(panic);
        }
    }));
}

/// Runs `call`. If it panics, the error reads like `panicked at src/main.rs:7: no such key`.
pub(crate) fn catch<T>(call: impl FnOnce() -> T) -> Result<T, String> {
    catch_payload(call).map_err(|payload| {
        let message = format!("panicked{}: {}", take_panic_location(), message_of(&*payload));
        // `panic_any` can throw a value of the user's, whose destructor may panic in turn.
        drop(Isolated::new(payload));
        message
    })
}

/// Like [`catch`] for a future. It also covers the destructors that run when `future` is cancelled.
pub(crate) async fn catch_async<T>(future: BoxFuture<'_, T>) -> Result<T, String> {
    let mut future = Isolated::new(future);
    std::future::poll_fn(|context| match catch(|| future.poll_unpin(context)) {
        Ok(poll) => poll.map(Ok),
        Err(panic) => Poll::Ready(Err(panic)),
    })
    .await
}

/// Holds a value of the user's, and turns a panic in its destructor into a warning. The `Option` is
/// `None` only during `drop`.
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
        if let Err(payload) = catch_payload(|| drop(self.0.take())) {
            // The message is left out, since we do not know here which secrets it could hold.
            tracing::warn!("a destructor panicked{}", take_panic_location());
            if !payload.is::<String>() {
                // The payload is what the panic has thrown, and may be a value of the user's. Its
                // destructor could panic too, and so on without end, so the payload is leaked.
                std::mem::forget(payload);
            }
        }
    }
}

/// `catch_unwind`, with the panic hook silenced. Calls can be nested.
fn catch_payload<T>(call: impl FnOnce() -> T) -> std::thread::Result<T> {
    let was_catching = IS_CATCHING.replace(true);
    let result = catch_unwind(AssertUnwindSafe(call));
    IS_CATCHING.set(was_catching);
    result
}

/// The location of the panic that was just caught; empty if [`install_hook`] was not called.
fn take_panic_location() -> String {
    PANIC_LOCATION.take().unwrap_or_default()
}

/// The text of a panic. `panic!` throws a `&str` for a literal message, and a `String` for a
/// formatted one.
fn message_of(payload: &(dyn Any + Send)) -> &str {
    if let Some(literal) = payload.downcast_ref::<&str>() {
        literal
    } else if let Some(formatted) = payload.downcast_ref::<String>() {
        formatted
    } else {
        "no message"
    }
}
