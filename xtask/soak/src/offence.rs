//! What an operator must never do, and what the soak therefore looks for.

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Offence {
    /// A handler never finished with a Volume's creation, its last size or its deletion.
    LostChange,
    /// The delete handler did not get the id that the create handler had returned.
    LostResult,
    /// A Volume is being deleted, and the finalizer never comes off.
    StrandedFinalizer,
    /// A handler's result was written to another Volume.
    WrongUid,
    /// A handler ran again for a change that it had finished, with no crash or handover to blame.
    Repeat,
    /// Two handler calls for one Volume ran at the same time.
    Overlap,
    /// A Volume lacks its ConfigMap or its Secret.
    LostChild,
    /// A Volume still has the ConfigMap of an earlier size.
    DoubledChild,
    /// A ConfigMap has outlived its Volume.
    OrphanedChild,
    /// A password that should be kept was made again.
    NewPassword,
    /// A Volume was `Ready` before each handler had finished with its size.
    EarlyReady,
    /// The operator keeps writing although nothing changes any more.
    EndlessWrites,
}

/// One case of an offence.
pub struct Finding {
    pub offence: Offence,
    pub evidence: String,
}

impl Offence {
    pub const ALL: [Self; 12] = [
        Self::LostChange,
        Self::LostResult,
        Self::StrandedFinalizer,
        Self::WrongUid,
        Self::Repeat,
        Self::Overlap,
        Self::LostChild,
        Self::DoubledChild,
        Self::OrphanedChild,
        Self::NewPassword,
        Self::EarlyReady,
        Self::EndlessWrites,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::LostChange => "lost changes",
            Self::LostResult => "lost results",
            Self::StrandedFinalizer => "stranded finalizers",
            Self::WrongUid => "writes to a wrong UID",
            Self::Repeat => "unexplained repeats",
            Self::Overlap => "objects handled in two places at once",
            Self::LostChild => "lost children",
            Self::DoubledChild => "doubled children",
            Self::OrphanedChild => "orphaned children",
            Self::NewPassword => "passwords made twice",
            Self::EarlyReady => "objects that were ready early",
            Self::EndlessWrites => "writes at rest",
        }
    }

    /// Whether a finding may only mean that the operator is still catching up. The soak then waits,
    /// and looks again.
    pub fn may_heal(self) -> bool {
        matches!(
            self,
            Self::LostChange
                | Self::StrandedFinalizer
                | Self::LostChild
                | Self::DoubledChild
                | Self::EndlessWrites
        )
    }

    pub fn because(self, evidence: String) -> Finding {
        Finding { offence: self, evidence }
    }
}
