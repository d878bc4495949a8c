//! A paginated list whose page size adapts to the size of the objects.
//!
//! The server limits a page by the number of objects, but memory is used by the byte: 500 large
//! Secrets make a page of 500 MiB. So each page asks for as many objects as should fill 2 MiB,
//! going by the page before.

use bytes::Bytes;

use super::{Api, api::PAGE_LIMIT, garbled};
use crate::{
    failure::{Cause, Failure},
    json::raw::{Page, RawObject},
};

/// How many objects the first page asks for. They are few, since their size is not known yet.
const FIRST_PAGE_OBJECTS: usize = 20;
const MOST_PAGE_OBJECTS: usize = 500;
/// The size that a page should have.
const TARGET_PAGE_BYTES: usize = 2 << 20;
/// A page that turns out longer than this is broken off, and asked for again with fewer objects.
const MOST_PAGE_BYTES: usize = 8 << 20;
/// By how much the number of objects is divided after a page was broken off.
const SHRINK_FACTOR: usize = 8;
/// The fewest objects that `read` sets as the size of the next page. It is not 1, because `fetch`
/// lets a page of one object exceed [`MOST_PAGE_BYTES`].
const FEWEST_PAGE_OBJECTS: usize = 2;

/// Which objects a list or a watch asks for, and how much of each.
#[derive(Clone, Default)]
pub struct Selection {
    /// A label selector; empty selects all.
    pub labels: String,
    /// A field selector; empty selects all.
    pub fields: String,
    /// Whether to ask for `PartialObjectMetadata` in place of whole objects.
    pub metadata_only: bool,
}

impl Selection {
    /// Whole objects that match a field selector.
    pub fn by_fields(fields: String) -> Self {
        Self { fields, ..Self::default() }
    }

    /// Whether a selector leaves objects out.
    pub fn is_filtered(&self) -> bool {
        !self.labels.is_empty() || !self.fields.is_empty()
    }

    /// The URL of `collection` with these parameters and the selectors. Empty values are left out.
    pub fn url(&self, collection: &str, parameters: &[(&str, &str)]) -> String {
        let selectors = [("labelSelector", &*self.labels), ("fieldSelector", &*self.fields)];
        let mut query = form_urlencoded::Serializer::new(String::new());
        query.extend_pairs(
            parameters.iter().chain(&selectors).filter(|(_, value)| !value.is_empty()),
        );
        format!("{collection}?{}", query.finish())
    }
}

/// A list in progress. Call [`fetch`](Self::fetch) and [`read`](Self::read) in turn.
pub struct Pages {
    collection: String,
    selection: Selection,
    /// How many objects the next page asks for.
    page_size: usize,
    /// The `continue` token of the next page: empty for the first page, and `None` after the last.
    next_token: Option<String>,
    /// The page that was fetched most recently. The next page reuses its buffer.
    previous_page: Bytes,
    /// The list's `resourceVersion`.
    pub version: String,
}

impl Pages {
    /// Starts a list of the collection at this path.
    pub fn new(collection: String, selection: Selection) -> Self {
        Self {
            collection,
            selection,
            page_size: FIRST_PAGE_OBJECTS,
            next_token: Some(String::new()),
            previous_page: Bytes::new(),
            version: String::new(),
        }
    }

    /// Whether the last page has been read.
    pub fn is_done(&self) -> bool {
        self.next_token.is_none()
    }

    /// The next page, to be given to [`read`](Self::read); `None` after the last page.
    pub async fn fetch(&mut self, api: &Api) -> Result<Option<Bytes>, Failure> {
        let Some(token) = &self.next_token else { return Ok(None) };
        loop {
            let limit = self.page_size.to_string();
            let url =
                self.selection.url(&self.collection, &[("limit", &limit), ("continue", token)]);
            // Some servers send everything, whatever the limit. So a page that cannot be made any
            // smaller is allowed far more bytes.
            let can_shrink = self.page_size > 1;
            let most_bytes = if can_shrink { MOST_PAGE_BYTES } else { PAGE_LIMIT };
            let buffer = std::mem::take(&mut self.previous_page);
            match api.page_over(&url, self.selection.metadata_only, buffer, most_bytes).await {
                Ok(page) => {
                    self.previous_page = page.clone();
                    return Ok(Some(page));
                }
                Err(failure) if can_shrink && *failure.cause() == Cause::TooLarge => {
                    self.page_size = (self.page_size / SHRINK_FACTOR).max(1);
                }
                Err(failure) => return Err(failure),
            }
        }
    }

    /// Splits a page into its objects, and notes where the next page begins and how many objects to
    /// ask for.
    pub fn read<'a>(&mut self, body: &'a [u8]) -> Result<Vec<RawObject<'a>>, Failure> {
        let Page { metadata, items } = Page::parse(body).ok_or_else(garbled)?;
        if !items.is_empty() {
            let bytes_per_object = (body.len() / items.len()).max(1);
            self.page_size = (TARGET_PAGE_BYTES / bytes_per_object)
                .clamp(FEWEST_PAGE_OBJECTS, MOST_PAGE_OBJECTS);
        }
        self.next_token = if metadata.next.is_empty() { None } else { Some(metadata.next) };
        self.version = metadata.resource_version;
        Ok(items)
    }
}
