//! Objects as JSON, by URL path.

use http::{Method, Request, header::CONTENT_TYPE};
use kube::Client;
use serde_json::{Value, json};

use crate::{Error, error::Doing, until};

/// A collection, such as `/api/v1/namespaces/default/pods`, read and written as plain JSON.
///
/// Every method fails with the server's reply if the server refuses.
#[derive(Clone)]
pub struct Objects {
    client: Client,
    path: String,
}

impl Objects {
    /// The collection at `path`.
    pub fn new(client: Client, path: impl Into<String>) -> Self {
        Self { client, path: path.into() }
    }

    async fn send(
        &self,
        method: Method,
        rest: &str,
        content_type: &str,
        body: Option<&Value>,
    ) -> Result<Value, Error> {
        let uri = format!("{}{rest}", self.path);
        let request = Request::builder().method(method).uri(uri).header(CONTENT_TYPE, content_type);
        let body = body.map(|body| body.to_string().into_bytes()).unwrap_or_default();
        Ok(self.client.request(request.body(body).doing("make the request")?).await?)
    }

    /// Creates an object.
    pub async fn create(&self, object: Value) -> Result<Value, Error> {
        self.send(Method::POST, "", "application/json", Some(&object)).await
    }

    /// Reads an object; `None` if there is none of that name.
    pub async fn get(&self, name: &str) -> Result<Option<Value>, Error> {
        match self.send(Method::GET, &format!("/{name}"), "application/json", None).await {
            Err(Error::Api(kube::Error::Api(status))) if status.code == 404 => Ok(None),
            found => found.map(Some),
        }
    }

    /// Reads every object.
    pub async fn list(&self) -> Result<Vec<Value>, Error> {
        let mut list = self.send(Method::GET, "", "application/json", None).await?;
        Ok(serde_json::from_value(list["items"].take()).unwrap_or_default())
    }

    /// Sends a merge patch. `name` may end in a subresource, like `web/status`.
    pub async fn patch(&self, name: &str, patch: Value) -> Result<Value, Error> {
        self.send(Method::PATCH, &format!("/{name}"), "application/merge-patch+json", Some(&patch))
            .await
    }

    /// Creates or updates an object by server-side apply.
    pub async fn apply(&self, object: Value) -> Result<Value, Error> {
        let name = object["metadata"]["name"].as_str().unwrap_or_default();
        let rest = format!("/{name}?fieldManager=operator-testkit&force=true");
        self.send(Method::PATCH, &rest, "application/apply-patch+yaml", Some(&object)).await
    }

    /// Asks for an object's deletion.
    pub async fn delete(&self, name: &str) -> Result<(), Error> {
        self.send(Method::DELETE, &format!("/{name}"), "application/json", Some(&json!({})))
            .await
            .map(drop)
    }

    /// Deletes exactly this state of `object`.
    pub(crate) async fn delete_unchanged(&self, object: &Value) -> Result<Value, Error> {
        let (metadata, name) =
            (&object["metadata"], object["metadata"]["name"].as_str().unwrap_or_default());
        let options = json!({"preconditions": {"resourceVersion": metadata["resourceVersion"]}});
        self.send(Method::DELETE, &format!("/{name}"), "application/json", Some(&options)).await
    }

    /// Asks for the deletion of every object.
    pub async fn delete_all(&self) -> Result<(), Error> {
        self.send(Method::DELETE, "", "application/json", Some(&json!({}))).await.map(drop)
    }

    /// Waits up to a minute until the object exists and `holds`. The error shows its last state.
    pub async fn until(&self, name: &str, holds: impl Fn(&Value) -> bool) -> Result<Value, Error> {
        self.wait(name, |object| object.is_some_and(&holds)).await.map(Option::unwrap_or_default)
    }

    /// Waits up to a minute until there is no object of that name.
    pub async fn until_gone(&self, name: &str) -> Result<(), Error> {
        self.wait(name, |object| object.is_none()).await.map(drop)
    }

    async fn wait(
        &self,
        name: &str,
        holds: impl Fn(Option<&Value>) -> bool,
    ) -> Result<Option<Value>, Error> {
        let check = async || self.get(name).await.ok().filter(|object| holds(object.as_ref()));
        let waited = until(&format!("{}/{name}", self.path), check).await;
        let Err(error) = waited else { return waited };
        let mut last = self.get(name).await?.unwrap_or_default();
        if let Some(Value::Object(metadata)) = last.get_mut("metadata") {
            metadata.remove("managedFields");
        }
        Err(Error::Other(format!("{error}, which is now {last:#}")))
    }
}
