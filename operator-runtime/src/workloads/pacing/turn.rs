//! Asks for one workload's turn, and keeps the workload's place in the line and its parent's
//! condition up to date.

use operator_core::{
    events::{Note, Subject},
    object::Object,
    planner::Cause,
    status::conditions,
    workloads::pacing::{
        Answer, CONDITION, ParentRef, PodCounts, Request, TemplateDigest, TemplateState, Wait,
        WindowState, WorkloadRef,
    },
};

use super::Window;
use crate::{children::ChildClient, clock, cluster::Waiter, object_name::ObjectName, plan_mode};

/// One workload's dealings with the turns, during one call of `apply`.
pub(super) struct TurnClient<'a> {
    children: &'a ChildClient,
    pub(super) workload: WorkloadRef,
    parent: ParentRef,
    window: WindowState,
    /// The workload holds a turn.
    pub(super) has_turn: bool,
    /// Why its restart waits.
    pub(super) wait: Option<Wait>,
    /// It has been in the line at some time during this call.
    was_in_line: bool,
}

impl<'a> TurnClient<'a> {
    pub(super) fn new(
        children: &'a ChildClient,
        name: &ObjectName,
        window: Option<&Window>,
    ) -> Self {
        let parent = ParentRef {
            resource: children.parents().id.to_string(),
            key: children.scope.entry.key.to_string(),
            uid: children.scope.object.uid().into(),
        };
        Self {
            children,
            workload: workload_ref(children, name.namespace(), name.name()),
            parent,
            window: window.map_or(WindowState::Absent, |window| window.state_at(clock::wall())),
            has_turn: false,
            wait: None,
            was_in_line: false,
        }
    }

    /// The first paced `apply` of a process starts the pacer, and reads the Lease.
    async fn read_turns_once(&self) {
        let cluster = &self.children.cluster;
        let was_read = || cluster.pacing.known(|known| known.was_read);
        if !was_read() {
            cluster.pacing.is_in_use.send_replace(true);
            let access = cluster.access_turns().await;
            if !was_read() {
                // A failure is noted, and is the answer to each request for a turn.
                let _ = access.read().await;
            }
        }
    }

    /// Asks to restart the workload's pods: for the waiting template of `state`, or if there is none
    /// for the applied template. Returns the template that may be applied now.
    pub(super) async fn request(
        &mut self,
        state: &TemplateState,
        pods: PodCounts,
    ) -> TemplateDigest {
        self.read_turns_once().await;
        let cluster = &self.children.cluster;
        let access = cluster.access_turns().await;
        let request = Request {
            workload: &self.workload,
            parent: &self.parent,
            applied: state.applied,
            desired: state.waiting.unwrap_or(state.applied),
            is_urgent: state.urgent,
            pods,
            window: &self.window,
            now: clock::wall(),
        };
        // Nobody can say which workloads would be first, so a plan shows each as waiting.
        let limit = if plan_mode::is_on() { 0 } else { cluster.config.restarts_at_once };
        let ahead = {
            let line = cluster.pacing.line.lock();
            line.ahead_of(&self.parent.uid, &self.workload, state.urgent, limit)
        };
        let mut had_turn = false;
        let answered = access.change(|turns| {
            had_turn = turns.of(&self.workload).is_some();
            turns.request(&request, limit, ahead)
        });
        let answer = match answered.await {
            Ok(answer) => answer,
            Err(why) => {
                let mut turns = cluster.pacing.known(|known| known.turns.clone());
                match turns.request(&request, 0, 0).wait {
                    Some(wait) if !wait.is_for_a_turn() => Answer::waiting(&request, wait),
                    _ => Answer::waiting(&request, Wait::ForLease(why)),
                }
            }
        };
        self.has_turn = answer.has_turn;
        self.wait = answer.wait;
        if let Some(wait) = self.wait.clone() {
            self.join_line(wait, state.urgent && !answer.has_turn);
        } else {
            self.leave_line();
        }
        drop(access);
        if answer.has_turn && !had_turn && !plan_mode::is_on() {
            self.report_new_turn();
        }
        answer.target
    }

    /// For a template that needs no turn. If the workload holds a turn all the same, the turn now
    /// lasts until the pods have that template.
    pub(super) async fn follow(&mut self, template: TemplateDigest) {
        self.read_turns_once().await;
        let cluster = &self.children.cluster;
        self.wait = None;
        let target = cluster.pacing.known(|known| {
            let turn = known.turns.of(&self.workload).filter(|turn| turn.parent == self.parent);
            if known.failure.is_some() { None } else { turn.map(|turn| turn.target) }
        });
        self.has_turn = target.is_some();
        if target.is_some_and(|target| target != template) {
            let access = cluster.access_turns().await;
            let followed =
                access.change(|turns| turns.follow(&self.workload, template, clock::wall()));
            self.has_turn = followed.await.is_ok();
        }
    }

    /// Gives back a turn in which no pod has restarted, because the server has refused the template.
    pub(super) async fn give_back_unused(&mut self, applied: TemplateDigest) {
        let access = self.children.cluster.access_turns().await;
        // If this fails, the turn is given back at the timeout.
        let _ = access.change(|turns| turns.give_back_unused(&self.workload, applied)).await;
    }

    fn report_new_turn(&self) {
        let message = format!("{} has its turn, and restarts", self.workload);
        tracing::info!("{message}");
        let subject = Subject::of(&self.children.scope.object);
        let note = Note { subject, warning: false, reason: "RestartBegun".into(), message };
        self.children.cluster.recorder.post(note);
    }

    fn join_line(&mut self, wait: Wait, is_urgent: bool) {
        if plan_mode::is_on() {
            return;
        }
        let ChildClient { cluster, scope, context, .. } = self.children;
        let run = &context.call.run;
        let can_be_woken = run.cause == Cause::Reconcile || runs_once(run.cause);
        let is_for_a_turn = wait.is_for_a_turn();
        cluster.pacing.line.lock().join(Waiter {
            workload: self.workload.clone(),
            parent: scope.entry.clone(),
            parent_uid: self.parent.uid.clone(),
            handler: if can_be_woken { Some(run.handler) } else { None },
            wait,
            is_pending: self.wait.is_some(),
            is_urgent,
            window_changes_at: self.window.changes_at(),
        });
        self.was_in_line = true;
        if is_for_a_turn || self.window.changes_at().is_some() {
            cluster.pacing.request_round();
        }
    }

    fn leave_line(&mut self) {
        let pacing = &self.children.cluster.pacing;
        if pacing.line.lock().leave(&self.parent.uid, &self.workload) {
            self.was_in_line = true;
            // A turn that was kept for this workload may now be for the next one.
            pacing.request_round();
        }
    }

    /// Brings the line and the parent's condition up to date, once all requests have been made.
    pub(super) fn conclude(&mut self) {
        if let WindowState::Invalid(why) = self.window.clone() {
            let message = format!("the window of {} is invalid; correct {why}", self.workload);
            self.children.warn_once("InvalidWindow", &message);
            if self.wait.is_none() {
                let is_urgent = false;
                self.join_line(Wait::InvalidWindow(why), is_urgent);
            }
        } else if self.wait.is_none() {
            self.leave_line();
        }
        let ChildClient { cluster, scope, .. } = self.children;
        let has_condition = conditions::find(scope.object.part("status"), CONDITION).is_some();
        if (has_condition || self.was_in_line)
            && !plan_mode::is_on()
            && let Some(patch) = cluster.restart_condition(self.children.parents(), &scope.object)
        {
            scope.edit.push(patch);
        }
    }
}

/// Whether a handler that is called for this cause is not called again once it has succeeded.
pub(super) fn runs_once(cause: Cause) -> bool {
    matches!(cause, Cause::Create | Cause::Update | Cause::Field | Cause::Resume)
}

fn workload_ref(children: &ChildClient, namespace: Option<&str>, name: &str) -> WorkloadRef {
    WorkloadRef {
        resource: children.kind().id.plural.clone(),
        namespace: namespace.unwrap_or_default().into(),
        name: name.into(),
    }
}

/// Reads the Lease anew, and says whether `workload` holds a turn.
pub(crate) async fn has_turn_on_server(children: &ChildClient, workload: &Object) -> bool {
    let workload = workload_ref(children, workload.namespace(), workload.name());
    let access = children.cluster.access_turns().await;
    access.read().await.is_ok()
        && children.cluster.pacing.known(|known| known.turns.of(&workload).is_some())
}
