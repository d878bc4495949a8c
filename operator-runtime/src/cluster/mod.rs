//! The live state for one API server. It holds no handler and starts no task.

mod recorder;
mod resource;

pub(crate) use self::{
    recorder::Poster,
    resource::{Follower, Watched, rediscover},
};
