//! Starts, stops and restarts the operators of a harness.
//!
//! A harness has one operator of its *own*, which it confines to the test's namespace. A test can
//! start further operators with [`Harness::spawn`].
//!
//! An *exploration* is a crash test ([`Harness::explore`]). It gives the harness an *interceptor*,
//! which sees each request and decides when the operator is to crash.

use std::sync::Arc;

use k8s_openapi::api::core::v1::Namespace;
use operator_runtime::{__private::Observer, Operator};

use super::{
    Harness, RunningOperator,
    always::Monitors,
    explore::Phase,
    runner::{Ending, Launch, START_TIMEOUT},
    webhooks,
};
use crate::{Error, until_within};

impl Harness {
    /// Stops the operator as SIGTERM would.
    ///
    /// # Errors
    /// If it had ended with an error.
    pub async fn stop(&self) -> Result<(), Error> {
        self.end_for_the_test(Ending::Graceful).await
    }

    /// Ends the operator as kill -9 would: running handlers are dropped, and nothing more is
    /// written.
    ///
    /// # Errors
    /// If it had ended with an error.
    pub async fn crash(&self) -> Result<(), Error> {
        self.end_for_the_test(Ending::Crash).await
    }

    /// Stops the operator if it runs, builds it anew, and waits until its watches are live.
    ///
    /// # Errors
    /// If it does not start.
    pub async fn restart(&self) -> Result<(), Error> {
        self.stop().await?;
        // If an exploration crashes the operator while it starts, the exploration starts it again.
        self.unless_crashed(self.launch()).await.unwrap_or(Ok(()))
    }

    async fn end_for_the_test(&self, ending: Ending) -> Result<(), Error> {
        loop {
            if let Some(ended) = self.unless_crashed(self.end(ending)).await {
                return ended;
            }
        }
    }

    /// Does `work`, unless an exploration crashes the operator first. It then returns `None` once the
    /// exploration is done with that.
    async fn unless_crashed<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let Some(interceptor) = &self.interceptor else { return Some(work.await) };
        interceptor.until(Phase::is_up).await;
        tokio::select! {
            biased;
            () = interceptor.until(|phase| !phase.is_up()) => {}
            result = work => return Some(result),
        }
        interceptor.until(Phase::is_up).await;
        None
    }

    /// Ends a test on a cluster of your own: deletes the namespace while the operator can still
    /// remove its finalizers, and then stops the operator. On a control plane of the testkit, it
    /// only stops the operator.
    ///
    /// # Errors
    /// If the namespace does not go.
    pub async fn finish(mut self) -> Result<(), Error> {
        let always = self.check_always().await;
        if self.control_plane().is_none() {
            // The deletion of the namespace is no part of the test.
            self.monitors = Monitors::default();
            if !self.is_running() {
                self.restart().await?;
            }
            self.objects::<Namespace>().delete(&self.namespace).await?;
            self.until_gone::<Namespace>(&self.namespace).await?;
        }
        self.stop().await.and(always)
    }

    /// Builds the harness's operator once more, to be changed and given to [`spawn`](Self::spawn).
    pub fn build_operator(&self) -> Operator {
        (self.build_operator)()
    }

    /// Starts a further operator, such as a second replica or the next release.
    ///
    /// It runs exactly as it is configured, so give it its namespaces, its election and its
    /// webhooks' URL. It shares the harness's user, faults, clock, calls and log, and
    /// [`settle`](Self::settle) waits for it too. [`explore`](Self::explore) does not crash it.
    ///
    /// # Errors
    /// If no thread or temporary file can be made.
    pub fn spawn(&self, operator: Operator) -> Result<RunningOperator, Error> {
        RunningOperator::spawn(Launch {
            operator,
            observed: self.observer.add_operator(),
            kubeconfig: self.proxy.config(self.login.token()),
            own_proxy: None,
            log: self.log.clone(),
        })
    }

    /// Starts the harness's own operator, and waits until its watches and webhooks work.
    pub(super) async fn launch(&self) -> Result<(), Error> {
        // On a restart, the new operator serves its webhooks on the same port as the old operator,
        // so wait until that port is free.
        if self.observer.had_webhooks() {
            webhooks::until_closed(self.webhook_port).await?;
        }
        let running = self.spawn_own_operator().await?;
        let status = running.status();
        // Store the operator in `self.running` before the wait. An exploration may crash the
        // operator while it starts, and looks for it there.
        *self.running.lock() = Some(running);

        let limit = self.patience.max(START_TIMEOUT);
        let has_started = async || status.is_ready_or_ended().then_some(());
        if let Err(timeout) = until_within(limit, "the operator to start", has_started).await {
            return Err(self.failure(format!("{timeout}: {}", status.why_not_ready()), &[]));
        }
        // The operator has ended while it started, as with a bad setting. `end` returns its error.
        if !status.is_running() {
            return self.end(Ending::Graceful).await;
        }
        // Wait until the API server calls the webhooks. The user's own cluster may have several API
        // servers, where one server's answer proves nothing, so there the wait is left out.
        if self.observer.had_webhooks() && self.control_plane().is_some() {
            webhooks::until_in_effect(&self.admin, self.webhook_port).await?;
        }
        Ok(())
    }

    async fn spawn_own_operator(&self) -> Result<RunningOperator, Error> {
        let webhook_address = ([127, 0, 0, 1], self.webhook_port).into();
        let mut operator = self.build_operator();
        for (url, give) in &self.outside_urls {
            operator = give(operator, self.outside(url)?);
        }
        let operator = Observer::confine(operator, &self.namespace, webhook_address);
        let operator = self.also_watched.iter().fold(operator, Operator::namespace);
        let Some(interceptor) = &self.interceptor else {
            return self.spawn(operator);
        };

        // In an exploration, each start of the operator has a proxy of its own. The interceptor can
        // then tell a late request of the crashed operator from a request of its successor.
        let observed = self.observer.add_operator();
        let upstream = self.proxy.upstream_client();
        let intercepted = interceptor.clone().for_operator(upstream, Arc::downgrade(&observed));
        let proxy = self.proxy.with_upstream_client(intercepted).await?;
        RunningOperator::spawn(Launch {
            operator,
            observed,
            kubeconfig: proxy.config(self.login.token()),
            own_proxy: Some(proxy),
            log: self.log.clone(),
        })
    }

    /// Ends the harness's own operator, if it has one.
    pub(super) async fn end(&self, ending: Ending) -> Result<(), Error> {
        let Some(running) = self.running.lock().take() else { return Ok(()) };
        running.end(ending).await.map_err(|error| self.failure(error, &[]))
    }

    /// How far an exploration is with crashing and restarting the operator. Outside an exploration,
    /// the phase is always `Up`.
    pub(super) fn phase(&self) -> Phase {
        match &self.interceptor {
            Some(interceptor) => interceptor.phase(),
            None => Phase::Up,
        }
    }

    /// Whether any operator of the harness runs. An operator that an exploration is restarting
    /// counts as running, so that the test's waits go on through the restart.
    pub(super) fn is_running(&self) -> bool {
        !self.phase().is_up() || self.observer.has_running_operator()
    }
}
