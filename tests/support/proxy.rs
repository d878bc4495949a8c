//! The testkit's fault proxy, with the rule that every injected fault must fire.

use std::{ops::Deref, panic::Location};

use operator_testkit::{ControlPlane, Error, Fault, Injected};

pub struct FaultProxy(operator_testkit::FaultProxy);

/// Lifts the fault when it is dropped, and fails the test if the fault never fired.
#[must_use]
pub struct MustFire(Injected, &'static Location<'static>);

impl FaultProxy {
    pub async fn start(plane: &ControlPlane) -> Result<Self, Error> {
        operator_testkit::FaultProxy::start(plane).await.map(Self)
    }

    #[track_caller]
    pub fn inject(&self, fault: Fault) -> MustFire {
        MustFire(self.0.inject(fault), Location::caller())
    }
}

impl Deref for FaultProxy {
    type Target = operator_testkit::FaultProxy;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl MustFire {
    pub fn hits(&self) -> usize {
        self.0.hits()
    }

    pub async fn until_fired(&self) {
        operator_testkit::until("the fault to fire", async || (self.hits() > 0).then_some(()))
            .await
            .unwrap();
    }
}

impl Drop for MustFire {
    fn drop(&mut self) {
        assert!(
            self.hits() > 0 || std::thread::panicking(),
            "the fault injected at {} never fired",
            self.1
        );
    }
}
