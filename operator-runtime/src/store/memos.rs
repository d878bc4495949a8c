//! The values behind the `Memo` extractor, in which handlers keep data in memory from one call to
//! the next. Each object has at most one value of each type, and its handlers share that value.

use std::{any::TypeId, collections::HashMap};

use parking_lot::Mutex;

use crate::decode::Erased;

/// The values, by their type.
#[derive(Default)]
pub(crate) struct Memos(Mutex<HashMap<TypeId, Erased>>);

impl Memos {
    pub(crate) fn get_or_insert(&self, id: TypeId, make: impl FnOnce() -> Erased) -> Erased {
        self.0.lock().entry(id).or_insert_with(make).clone()
    }
}

/// The store drops an object while it holds its locks. A value's destructor is the user's code, and
/// may read a `Cache`, which takes those locks. So the values are dropped in a task of their own.
impl Drop for Memos {
    fn drop(&mut self) {
        let values = std::mem::take(self.0.get_mut());
        if !values.is_empty()
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            runtime.spawn(async move { drop(values) });
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use tokio::sync::oneshot;

    use super::*;

    struct Reader {
        store: Arc<Mutex<()>>,
        could_lock: Option<oneshot::Sender<bool>>,
    }

    impl Drop for Reader {
        fn drop(&mut self) {
            self.could_lock.take().unwrap().send(self.store.try_lock().is_some()).unwrap();
        }
    }

    #[tokio::test]
    async fn a_destructor_runs_after_the_lock_is_released() {
        let store = Arc::<Mutex<()>>::default();
        let (sender, could_lock) = oneshot::channel();
        let reader = Reader { store: store.clone(), could_lock: Some(sender) };
        let memos = Memos::default();
        memos.get_or_insert(TypeId::of::<Reader>(), || Erased::new(Arc::new(reader)));
        {
            let _locked = store.lock();
            drop(memos);
        }
        assert!(could_lock.await.unwrap());
    }
}
