//! What the operator tells people about an object, in the log and as a Kubernetes Event.

use std::sync::Arc;

/// How much a [`Notice`] matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Severity {
    /// All is well.
    Info,
    /// Something is wrong, and will be tried again or has been worked around.
    Warning,
    /// A handler has failed for good.
    Error,
}

/// Declares [`Reason`], so that each reason's name, severity and meaning stand in one place.
macro_rules! reasons {
    ($($(#[doc = $meaning:literal])+ $name:ident: $severity:ident,)+) => {
        /// What a notice is about. The variant's name is the reason of the Kubernetes Event.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Reason {
            $($(#[doc = $meaning])+ $name,)+
        }

        impl Reason {
            /// The reason as an Event or a condition has it.
            pub const fn as_str(self) -> &'static str {
                match self {
                    $(Self::$name => stringify!($name),)+
                }
            }

            /// How much a notice with this reason matters.
            pub fn severity(self) -> Severity {
                match self {
                    $(Self::$name => Severity::$severity,)+
                }
            }
        }
    };
}

reasons! {
    /// A handler has succeeded.
    Succeeded: Info,
    /// A handler has returned `Waiting`.
    Waiting: Info,
    /// An attempt has failed.
    HandlerFailed: Warning,
    /// A handler has failed for good, and is parked.
    HandlerGaveUp: Error,
    /// A handler that keeps no record is no longer parked.
    HandlerRecovered: Info,
    /// A call went on for long after its object was deleted.
    HandlerCancelled: Warning,
    /// A daemon ignored its `Stop`.
    DaemonCancelled: Warning,
    /// A failed handler is not tried again, since its field has moved on.
    RetryDropped: Warning,
    /// An `on::event` handler could not be given an event.
    EventSkipped: Warning,
    /// The object's handlers keep waking each other.
    HandlersLooping: Warning,
    /// The object has the pause annotation.
    Paused: Info,
    /// The object does not decode as a handler's type.
    Undecodable: Warning,
    /// The record names a create handler that the operator no longer has.
    HandlerHeld: Warning,
    /// The record is in the format of a later release.
    RecordTooNew: Warning,
    /// The annotation for the record holds something else.
    RecordUnreadable: Warning,
    /// Somebody else has written the record, so it may be out of date.
    RecordDistrusted: Warning,
    /// The record's digests are of an API version that is no longer served, and do not fit.
    VersionNotServed: Warning,
    /// The object is being taken over from kopf.
    Adopted: Info,
    /// What kopf has stored on the object cannot be read.
    KopfStateUnreadable: Warning,
    /// kopf's annotations have come back after the object was taken over.
    KopfStillRunning: Warning,
    /// A delete handler was not run.
    CleanupSkipped: Warning,
    /// The finalizer stays for a reason other than this process's own handlers.
    FinalizerKept: Warning,
    /// A child could not be given its label and its annotation.
    ChildNotMarked: Warning,
    /// Admission has denied a write.
    Denied: Warning,
    /// A write of a handler's result or edits has failed, and is retried.
    ResultNotWritten: Warning,
    /// A write of the record or the finalizer has failed, and is retried.
    RecordNotWritten: Warning,
    /// A handler's result or edit is not valid.
    ResultRejected: Warning,
    /// The API server has pruned fields that the schema lacks.
    FieldsDropped: Warning,
    /// A condition's type or reason is not valid.
    InvalidCondition: Warning,
    /// Many writes in a row have conflicted.
    WriteContended: Warning,
    /// Somebody keeps undoing a result, an edit or a condition.
    Contested: Warning,
    /// Somebody keeps undoing the record or the finalizer.
    RecordContested: Warning,
}

/// One thing to tell people about the object.
#[derive(Clone, Debug)]
pub struct Notice {
    /// What it is about.
    pub reason: Reason,
    /// The key of the handler that it concerns.
    pub handler: Option<Arc<str>>,
    /// What happened, and what follows.
    pub message: String,
    /// What differs from one repeat to the next. The Event leaves it out, so that repeats are
    /// counted.
    pub detail: Option<String>,
}

impl Notice {
    /// A notice with no detail.
    pub fn new(reason: Reason, handler: Option<Arc<str>>, message: String) -> Self {
        Self { reason, handler, message, detail: None }
    }

    /// Whether the message should go on to name who undoes the operator's writes. Only the
    /// object's `managedFields` tell, and the caller must read those from the server.
    pub fn has_a_rival(&self) -> bool {
        matches!(self.reason, Reason::Contested | Reason::RecordContested)
    }
}
