//! The turns of one installation, and who gets one.
//!
//! All turns are in one annotation of one Lease, and each write of it is conditional. So replicas
//! that share the objects cannot give out more turns than the limit, and a turn outlasts the process
//! that took it. The annotation is a stored format: see docs/record.md.
//!
//! A turn goes through these states:
//!
//! - **Taken.** The workload does not have the turn's template yet, as after a crash. The turn is
//!   given back if the window closes or the rollout is paused first.
//! - **Running.** The workload has the template, and its pods restart. What has begun is finished,
//!   and a further change of the template, such as a rollback, needs no new turn.
//! - **Halted.** The workload has not become ready in time. No other workload gets a turn.
//!
//! `review.rs` moves a running turn on, and ends it.

use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{PodCounts, TemplateDigest, WindowState};
use crate::{name::OperatorName, resource::ResourceId, stored::lease, time::Time};

/// The most turns in the Lease. A turn takes under 1 KiB, and an object's annotations 256 KiB.
pub const MOST_TURNS: usize = 200;

/// What follows the slash in the annotation's key.
const ANNOTATION: &str = "turns";

/// Names a workload.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct WorkloadRef {
    /// Its resource in `apps/v1`, such as `statefulsets`.
    pub resource: String,
    /// Its namespace.
    pub namespace: String,
    /// Its name.
    pub name: String,
}

impl WorkloadRef {
    /// Its resource.
    pub fn id(&self) -> ResourceId {
        ResourceId::new("apps", "v1", &self.resource)
    }
}

/// Such as `statefulset shop/orders`.
impl fmt::Display for WorkloadRef {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} {}/{}", self.resource.trim_end_matches('s'), self.namespace, self.name)
    }
}

/// Names a workload's parent, in the words of the workload's mark.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ParentRef {
    /// Its resource, such as `databases.example.com`.
    pub resource: String,
    /// Its `namespace/name`.
    pub key: String,
    /// Its UID.
    pub uid: String,
}

/// One workload's permission to restart its pods.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Turn {
    /// The workload that holds the turn.
    pub workload: WorkloadRef,
    /// The workload's parent.
    pub parent: ParentRef,
    /// The template that the workload gets in this turn.
    pub target: TemplateDigest,
    /// The template that the handler wanted when `target` was chosen.
    pub desired: TemplateDigest,
    /// The turn was given outside the window or during a halt, for an urgent change alone.
    pub urgent_only: bool,
    /// The turn holds although the workload may not have `target` yet: a person has released the
    /// workload, or an earlier template of this turn has restarted pods.
    pub binding: bool,
    /// The workload has been unready since before its turn, so the restart is not to blame.
    pub unready_before: bool,
    /// The workload has not become ready in time.
    pub halted: bool,
    /// The highest progress of the workload's pods towards `target`.
    pub progress: u64,
    /// When the turn began or last made progress, on the wall clock.
    pub progressed_at: Time,
}

/// The annotation's value, as JSON.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Turns {
    /// A person has run `rollout pause`.
    pub paused: bool,
    /// The turns that are held now.
    pub turns: Vec<Turn>,
}

/// A workload's request to restart.
#[derive(Clone, Copy)]
pub struct Request<'a> {
    /// The workload.
    pub workload: &'a WorkloadRef,
    /// Its parent.
    pub parent: &'a ParentRef,
    /// The template that it has.
    pub applied: TemplateDigest,
    /// The template that its handler wants. It equals `applied` for the StatefulSet of `Members`
    /// whose pods are outdated already.
    pub desired: TemplateDigest,
    /// The change of the data that `restart_on` names ignores the window and the halt.
    pub is_urgent: bool,
    /// Its pods.
    pub pods: PodCounts,
    /// Its maintenance window.
    pub window: &'a WindowState,
    /// The time on the wall clock.
    pub now: Time,
}

/// What a workload may do.
#[derive(Clone, Debug, PartialEq)]
pub struct Answer {
    /// The template to apply.
    pub target: TemplateDigest,
    /// The workload holds a turn.
    pub has_turn: bool,
    /// Why the restart, or the part of it that is not urgent, still waits.
    pub wait: Option<Wait>,
}

/// Why a restart waits.
#[derive(Clone, Debug, PartialEq)]
pub enum Wait {
    /// Other workloads hold all turns, or have waited longer.
    ForTurn,
    /// The turns cannot be read or written, for this reason.
    ForLease(String),
    /// The window is closed until this time.
    OutsideWindow(Time),
    /// The window does not parse or never opens, for this reason.
    InvalidWindow(String),
    /// A person has paused the rollout.
    Paused,
    /// This workload has not become ready after its restart.
    Halted(WorkloadRef),
}

impl Wait {
    /// Each [`reason`](Self::reason).
    pub const REASONS: [&str; 5] =
        ["WaitingForTurn", "OutsideWindow", "InvalidWindow", "Paused", "Halted"];

    /// The reason in the parent's condition.
    pub fn reason(&self) -> &'static str {
        match self {
            Self::ForTurn | Self::ForLease(_) => "WaitingForTurn",
            Self::OutsideWindow(_) => "OutsideWindow",
            Self::InvalidWindow(_) => "InvalidWindow",
            Self::Paused => "Paused",
            Self::Halted(_) => "Halted",
        }
    }

    /// Whether a free turn is all that the restart lacks.
    pub fn is_for_a_turn(&self) -> bool {
        matches!(self, Self::ForTurn | Self::ForLease(_))
    }
}

/// It follows the workload's name in a message.
impl fmt::Display for Wait {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::ForTurn => write!(out, "waits for its turn to restart"),
            Self::ForLease(why) => write!(out, "waits for its turn to restart, but {why}"),
            Self::OutsideWindow(opens) => write!(out, "waits for its window, at {opens}"),
            Self::InvalidWindow(why) => write!(out, "waits for a valid window; correct {why}"),
            Self::Paused => write!(out, "waits for `rollout resume`"),
            Self::Halted(other) => write!(out, "waits until {other} is ready after its restart"),
        }
    }
}

impl Turns {
    /// The name of the Lease, which is in the operator's own namespace.
    pub fn lease_name(operator: &OperatorName) -> String {
        format!("{}-restarts", operator.as_str())
    }

    /// The path of the Lease.
    pub fn lease_path(operator: &OperatorName, namespace: &str) -> String {
        format!("{}/{}", lease::collection_path(Some(namespace)), Self::lease_name(operator))
    }

    /// Reads the Lease. A malformed annotation is an error, since it may have held turns.
    pub fn read(lease: &Value, operator: &OperatorName) -> Result<Self, String> {
        let annotation = &lease["metadata"]["annotations"][operator.key(ANNOTATION)];
        let Some(text) = annotation.as_str() else { return Ok(Self::default()) };
        serde_json::from_str(text).map_err(|error| {
            format!("its annotation is malformed ({error}); delete the Lease to start afresh")
        })
    }

    /// The body that creates the Lease or, given the `resourceVersion` that was read, patches it.
    pub fn to_lease(&self, operator: &OperatorName, version: Option<&str>) -> Value {
        let annotations = json!({operator.key(ANNOTATION): json!(self).to_string()});
        let mut metadata = json!({"name": Self::lease_name(operator), "annotations": annotations});
        if let Some(version) = version {
            metadata["resourceVersion"] = version.into();
        }
        json!({"metadata": metadata})
    }

    /// The turn of a workload.
    pub fn of(&self, workload: &WorkloadRef) -> Option<&Turn> {
        self.turns.iter().find(|turn| turn.workload == *workload)
    }

    /// A workload that has halted the rollout.
    pub fn halted_by(&self) -> Option<&WorkloadRef> {
        self.turns.iter().find(|turn| turn.halted).map(|turn| &turn.workload)
    }

    /// How many more turns can be given. A halted turn restarts nothing any more, so it leaves room
    /// for an urgent change.
    pub fn free(&self, limit: usize) -> usize {
        let running = self.turns.iter().filter(|turn| !turn.halted).count();
        limit.saturating_sub(running).min(MOST_TURNS.saturating_sub(self.turns.len()))
    }

    /// Ends a workload's turn, if it has one.
    pub fn give_back(&mut self, workload: &WorkloadRef) {
        self.turns.retain(|turn| turn.workload != *workload);
    }

    /// Ends a workload's turn if no pod has restarted in it. `applied` is the workload's template.
    pub fn give_back_unused(&mut self, workload: &WorkloadRef, applied: TemplateDigest) {
        self.turns.retain(|turn| turn.workload != *workload || turn.has_begun(applied));
    }

    /// Gives a workload a turn whatever the limit, the window, the halt and the pause say, for
    /// `rollout release`. Returns `false` if the Lease is full.
    pub fn force(&mut self, request: &Request<'_>) -> bool {
        self.give_back(request.workload);
        if self.turns.len() >= MOST_TURNS {
            return false;
        }
        self.turns.push(Turn { binding: true, ..Turn::new(request, request.desired) });
        true
    }

    /// Answers a request, and takes a turn for it if it may. `limit` is `--restarts-at-once`, and
    /// `ahead` is the number of workloads that are to get a turn before this one.
    pub fn request(&mut self, request: &Request<'_>, limit: usize, ahead: usize) -> Answer {
        // The operator may have been down when the last restart finished, so that nobody has ended
        // its turn. And an earlier parent's turn is not for its successor.
        self.turns.retain(|turn| {
            let is_over = turn.target == request.applied && request.pods.is_rolled_out();
            turn.workload != *request.workload || !(is_over || turn.parent != *request.parent)
        });
        let obstacle = self.obstacle(request);
        let allowed = self.allowed_target(request, obstacle.is_some());
        let free = self.free(limit);
        let own = self.turns.iter_mut().find(|turn| turn.workload == *request.workload);
        let target = match (own, allowed) {
            (Some(turn), _) if turn.has_begun(request.applied) => {
                // New data, such as a corrected certificate, must not take a waiting release along.
                let is_fix = turn.halted && turn.desired.pod != request.desired.pod;
                turn.urgent_only &= obstacle.is_some() && !is_fix;
                let target = if turn.urgent_only {
                    allowed.unwrap_or(request.applied)
                } else {
                    request.desired
                };
                turn.retarget(target, request.desired, request.now);
                turn.binding = true;
                target
            }
            (Some(turn), Some(target)) => {
                turn.urgent_only = obstacle.is_some();
                turn.retarget(target, request.desired, request.now);
                target
            }
            (None, Some(target)) if ahead < free => {
                let urgent_only = obstacle.is_some();
                self.turns.push(Turn { urgent_only, ..Turn::new(request, target) });
                target
            }
            (None, Some(_)) => return Answer::waiting(request, Wait::ForTurn),
            (_, None) => {
                self.give_back(request.workload);
                return Answer::waiting(request, obstacle.unwrap_or(Wait::ForTurn));
            }
        };
        let wait = if target == request.desired { None } else { obstacle };
        Answer { target, has_turn: true, wait }
    }

    /// Has a workload's turn, if it holds one, follow a template that needs no turn: one that is
    /// asked for, or one that the workload has already.
    pub fn follow(&mut self, workload: &WorkloadRef, template: TemplateDigest, now: Time) {
        if let Some(turn) = self.turns.iter_mut().find(|turn| turn.workload == *workload) {
            turn.retarget(template, template, now);
        }
    }

    /// What keeps an ordinary restart from beginning, other than the lack of a turn.
    fn obstacle(&self, request: &Request<'_>) -> Option<Wait> {
        if let WindowState::Invalid(why) = request.window {
            return Some(Wait::InvalidWindow(why.clone()));
        }
        if self.paused {
            return Some(Wait::Paused);
        }
        if let Some(workload) = self.halted_by() {
            return Some(Wait::Halted(workload.clone()));
        }
        match request.window {
            WindowState::ClosedUntil(opens) => Some(Wait::OutsideWindow(*opens)),
            _ => None,
        }
    }

    /// The template that a new turn would apply. `None` if no restart may begin.
    fn allowed_target(&self, request: &Request<'_>, has_obstacle: bool) -> Option<TemplateDigest> {
        if !has_obstacle {
            Some(request.desired)
        } else if request.is_urgent && !self.paused {
            Some(TemplateDigest { pod: request.applied.pod, data: request.desired.data })
        } else {
            None
        }
    }
}

impl Turn {
    fn new(request: &Request<'_>, target: TemplateDigest) -> Self {
        Self {
            workload: request.workload.clone(),
            parent: request.parent.clone(),
            target,
            desired: request.desired,
            urgent_only: false,
            binding: false,
            unready_before: !request.pods.is_healthy(),
            halted: false,
            progress: 0,
            progressed_at: request.now,
        }
    }

    fn has_begun(&self, applied: TemplateDigest) -> bool {
        self.binding || self.target == applied
    }

    /// The pods start over with a new template, so their time does too.
    fn retarget(&mut self, target: TemplateDigest, desired: TemplateDigest, now: Time) {
        if self.target != target {
            self.progress = 0;
            self.progressed_at = now;
        }
        self.target = target;
        self.desired = desired;
    }
}

impl Answer {
    /// The workload keeps its template, and holds no turn.
    pub fn waiting(request: &Request<'_>, wait: Wait) -> Self {
        Self { target: request.applied, has_turn: false, wait: Some(wait) }
    }
}
