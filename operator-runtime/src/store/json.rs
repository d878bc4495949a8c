//! An object's JSON as the store keeps it.
//!
//! Objects of one kind are much alike. Those that are only read now and then, children and caches,
//! are compressed with the first of their kind as the dictionary.

use std::sync::Arc;

use lz4_flex::block::{compress_with_dict, decompress_with_dict};

/// What makes an object larger than this is mostly its own data, which a dictionary does not hold.
const LARGEST_COMPRESSED: usize = 32 << 10;

/// It is hashed again for each object.
const LONGEST_DICTIONARY: usize = 8 << 10;

#[derive(Clone)]
pub(crate) enum Json {
    Plain(Arc<[u8]>),
    Compressed(Arc<Compressed>),
}

pub(crate) struct Compressed {
    dictionary: Arc<[u8]>,
    block: Box<[u8]>,
    len: usize,
}

impl Json {
    /// An empty `dictionary` is filled with this `text`.
    pub(super) fn compress(text: Arc<[u8]>, dictionary: &mut Option<Arc<[u8]>>) -> Self {
        if text.len() > LARGEST_COMPRESSED {
            return Self::Plain(text);
        }
        let dictionary = dictionary
            .get_or_insert_with(|| text[..text.len().min(LONGEST_DICTIONARY)].into())
            .clone();
        let block = compress_with_dict(&text, &dictionary)[..].into();
        Self::Compressed(Arc::new(Compressed { dictionary, block, len: text.len() }))
    }

    pub(crate) fn text(&self) -> Arc<[u8]> {
        match self {
            Self::Plain(text) => text.clone(),
            // It cannot fail, since the block is our own.
            Self::Compressed(it) => {
                decompress_with_dict(&it.block, it.len, &it.dictionary).unwrap_or_default().into()
            }
        }
    }

    /// The length of the text.
    pub(crate) fn len(&self) -> usize {
        match self {
            Self::Plain(text) => text.len(),
            Self::Compressed(it) => it.len,
        }
    }
}

impl From<Vec<u8>> for Json {
    fn from(text: Vec<u8>) -> Self {
        Self::Plain(text.into())
    }
}

impl Default for Json {
    fn default() -> Self {
        Self::Plain(Arc::default())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_text_comes_back_whatever_the_dictionary() {
        let mut rng = fastrand::Rng::with_seed(18);
        for _ in 0..100 {
            let mut dictionary = None;
            for _ in 0..4 {
                let (longest, letters) = (1 << rng.usize(..17), rng.u8(1..));
                let text: Arc<[u8]> =
                    (0..rng.usize(..longest)).map(|_| rng.u8(..letters)).collect();
                let json = Json::compress(text.clone(), &mut dictionary);
                assert_eq!((json.len(), json.text()), (text.len(), text));
            }
        }
    }

    #[test]
    fn an_object_that_is_like_the_first_takes_little_room() {
        let shared: String = std::iter::repeat_with(fastrand::alphanumeric).take(2000).collect();
        let (text, mut dictionary) = (|name| format!("{name}{shared}").into_bytes().into(), None);
        Json::compress(text("a"), &mut dictionary);
        let second = Json::compress(text("b"), &mut dictionary);
        assert!(matches!(second, Json::Compressed(it) if it.block.len() < 100));
    }
}
