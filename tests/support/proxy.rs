//! Injected faults, with this project's rule that each of them must fire.

use std::{
    ops::Deref,
    panic::Location,
    sync::atomic::{AtomicUsize, Ordering},
};

use operator_testkit::{ControlPlane, Error, Fault, Injected, until};

/// The testkit's proxy for a [`Program`](crate::Program). An operator in the test's process goes
/// through its harness's proxy instead.
pub struct FaultProxy(operator_testkit::FaultProxy);

impl FaultProxy {
    pub async fn start(plane: &ControlPlane) -> Result<Self, Error> {
        operator_testkit::FaultProxy::start(plane).await.map(Self)
    }

    #[track_caller]
    pub fn inject(&self, fault: Fault) -> MustFire {
        MustFire::new(self.0.inject(fault))
    }
}

impl Deref for FaultProxy {
    type Target = operator_testkit::FaultProxy;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

/// Lifts the fault when it is dropped, and fails the test if the fault never fired.
#[must_use]
pub struct MustFire {
    fault: Injected,
    injected_at: &'static Location<'static>,
}

impl MustFire {
    #[track_caller]
    pub(crate) fn new(fault: Injected) -> Self {
        Self { fault, injected_at: Location::caller() }
    }

    pub fn hits(&self) -> usize {
        self.fault.hits()
    }

    pub async fn until_fired(&self) {
        until("the fault to fire", async || (self.hits() > 0).then_some(())).await.unwrap();
    }
}

impl Drop for MustFire {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            assert!(self.hits() > 0, "the fault injected at {} never fired", self.injected_at);
        }
    }
}

/// Lets the first `allowed` writes pass, and refuses the rest. Events and reviews always pass.
pub fn refuse_writes_after(allowed: usize) -> Fault {
    let writes = AtomicUsize::new(0);
    Fault::refuse().on(move |request| {
        let is_exempt = request.uri.contains("/events") || request.uri.contains("reviews");
        if request.method == "GET" || is_exempt {
            return false;
        }
        writes.fetch_add(1, Ordering::SeqCst) >= allowed
    })
}
