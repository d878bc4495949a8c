//! State that takes no heap memory while it is at its default.
//!
//! An operator may have 100,000 objects, of which a few dozen are being worked on. So whatever is
//! needed only during work is allocated on first use, and freed when the object comes to rest.

use std::ops::{Deref, DerefMut};

/// Bounds each list of the memory that no other limit bounds.
const LIST_LIMIT: usize = 64;

/// A type whose default value can be shared by all objects. `idle!` implements it.
pub(super) trait Idle: Default + 'static {
    fn idle() -> &'static Self;
}

macro_rules! idle {
    ($state:ty) => {
        impl $crate::planner::memory::lean::Idle for $state {
            fn idle() -> &'static Self {
                static IDLE: std::sync::LazyLock<$state> =
                    std::sync::LazyLock::new(Default::default);
                &IDLE
            }
        }
    };
}
pub(super) use idle;

/// A `T` that is allocated when it is first borrowed mutably.
#[derive(Debug, Default)]
pub(super) struct Lean<T>(Option<Box<T>>);

impl<T> Lean<T> {
    /// The state, unless it is unallocated. This is for a change that leaves the default as it is.
    pub(super) fn if_any(&mut self) -> Option<&mut T> {
        self.0.as_deref_mut()
    }

    pub(super) fn free_if(&mut self, is_idle: impl FnOnce(&T) -> bool) {
        self.0.take_if(|state| is_idle(state));
    }
}

impl<T: Idle> Deref for Lean<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_deref().unwrap_or_else(|| T::idle())
    }
}

impl<T: Idle> DerefMut for Lean<T> {
    fn deref_mut(&mut self) -> &mut T {
        self.0.get_or_insert_default()
    }
}

/// Appends `item`. If the list is full, its oldest item goes.
pub(super) fn push_bounded<T>(list: &mut Vec<T>, item: T) {
    if list.len() >= LIST_LIMIT {
        list.remove(0);
    }
    list.push(item);
}
