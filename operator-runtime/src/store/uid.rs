//! A UID that needs no allocation of its own. There is one for each stored object.

use std::{ops::Deref, sync::Arc};

#[derive(Clone)]
pub(crate) enum Uid {
    Uuid([u8; 36]),
    /// An aggregated server may use anything.
    Other(Arc<str>),
}

impl From<&str> for Uid {
    fn from(uid: &str) -> Self {
        uid.as_bytes().try_into().map_or_else(|_| Self::Other(uid.into()), Self::Uuid)
    }
}

impl Uid {
    pub(crate) fn is(&self, other: &str) -> bool {
        match self {
            Self::Uuid(bytes) => bytes == other.as_bytes(),
            Self::Other(text) => **text == *other,
        }
    }
}

impl Deref for Uid {
    type Target = str;

    fn deref(&self) -> &str {
        match self {
            Self::Uuid(bytes) => std::str::from_utf8(bytes).unwrap_or_default(),
            Self::Other(text) => text,
        }
    }
}
