//! A fake of the API that the `uptime` example calls.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, Mutex},
    time::Duration,
};

use axum::{
    Json, Router,
    extract::{Path, Query, Request, State},
    http::{HeaderMap, StatusCode},
    middleware::{self, Next},
    response::{IntoResponse, Response},
    routing::{get, post, put},
};
use serde_json::{Value, json};
use tempfile::NamedTempFile;
use tokio::{net::TcpListener, sync::watch};

type Parameters = Query<HashMap<String, String>>;

#[derive(Clone)]
pub struct FakeProvider {
    pub url: String,
    pub token_file: Arc<NamedTempFile>,
    data: Arc<Mutex<Data>>,
    /// The name of each check that has changed. A cursor is an index into it.
    changes: watch::Sender<Vec<String>>,
}

#[derive(Default)]
struct Data {
    checks: BTreeMap<String, Value>,
    replies_by_key: HashMap<String, Value>,
    repeats: usize,
    creates_to_throttle: usize,
}

impl FakeProvider {
    pub async fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let fake = Self {
            url: format!("http://{}/v1", listener.local_addr().unwrap()),
            token_file: NamedTempFile::new().unwrap().into(),
            data: Arc::default(),
            changes: watch::Sender::default(),
        };
        std::fs::write(fake.token_file.path(), "sesame\n").unwrap();
        let routes = Router::new()
            .route("/v1/checks", post(create).delete(delete))
            .route("/v1/checks/{id}", put(update))
            .route("/v1/changes", get(changes))
            .layer(middleware::from_fn(authenticate));
        tokio::spawn(axum::serve(listener, routes.with_state(fake.clone())).into_future());
        fake
    }

    /// The names and URLs of a namespace's checks.
    pub fn checks_in(&self, namespace: &str) -> Vec<String> {
        let data = self.data.lock().unwrap();
        let prefix = format!("{namespace}/");
        let line = |check: &Value| {
            Some(format!(
                "{} {}",
                check["name"].as_str()?.strip_prefix(&prefix)?,
                check["url"].as_str()?
            ))
        };
        data.checks.values().filter_map(line).collect()
    }

    /// How many creates had a key that it knew.
    pub fn repeats(&self) -> usize {
        self.data.lock().unwrap().repeats
    }

    pub fn throttle_next_create(&self) {
        self.data.lock().unwrap().creates_to_throttle += 1;
    }

    pub fn set_up(&self, name: &str, is_up: bool) {
        for check in
            self.data.lock().unwrap().checks.values_mut().filter(|check| check["name"] == name)
        {
            check["up"] = json!(is_up);
        }
        self.changes.send_modify(|names| names.push(name.into()));
    }

    pub fn remove(&self, name: &str) {
        self.data.lock().unwrap().checks.retain(|_, check| check["name"] != name);
        self.changes.send_modify(|names| names.push(name.into()));
    }
}

async fn authenticate(request: Request, next: Next) -> Response {
    match request.headers().get("Authorization") {
        Some(token) if token == "Bearer sesame" => next.run(request).await,
        _ => StatusCode::UNAUTHORIZED.into_response(),
    }
}

async fn create(
    State(fake): State<FakeProvider>,
    headers: HeaderMap,
    Json(mut check): Json<Value>,
) -> Response {
    let mut data = fake.data.lock().unwrap();
    let key = headers["Idempotency-Key"].to_str().unwrap();
    if data.creates_to_throttle > 0 {
        data.creates_to_throttle -= 1;
        return (StatusCode::TOO_MANY_REQUESTS, [("Retry-After", "1")]).into_response();
    }
    if let Some(reply) = data.replies_by_key.get(key).cloned() {
        data.repeats += 1;
        return Json(reply).into_response();
    }
    if !check["url"].as_str().unwrap().starts_with("https://") {
        return (StatusCode::UNPROCESSABLE_ENTITY, "the URL must be https").into_response();
    }
    let id = format!("check-{:06}", data.replies_by_key.len());
    check["id"] = json!(id);
    data.checks.insert(id, check.clone());
    data.replies_by_key.insert(key.into(), check.clone());
    Json(check).into_response()
}

async fn update(
    State(fake): State<FakeProvider>,
    Path(id): Path<String>,
    Query(query): Parameters,
    Json(wanted): Json<Value>,
) -> Result<Json<Value>, StatusCode> {
    let mut data = fake.data.lock().unwrap();
    let check = data.checks.get_mut(&id).filter(|check| check["owner"] == query["owner"]);
    let check = check.ok_or(StatusCode::NOT_FOUND)?;
    if !wanted["url"].as_str().unwrap().starts_with("https://") {
        return Err(StatusCode::UNPROCESSABLE_ENTITY);
    }
    check["url"] = wanted["url"].clone();
    Ok(Json(check.clone()))
}

async fn delete(State(fake): State<FakeProvider>, Query(query): Parameters) {
    fake.data.lock().unwrap().checks.retain(|_, check| check["owner"] != query["owner"]);
}

async fn changes(State(fake): State<FakeProvider>, Query(query): Parameters) -> Json<Value> {
    let mut names = fake.changes.subscribe();
    let after = query.get("after").map(|cursor| cursor.parse().unwrap());
    if let Some(after) = after {
        let _ = tokio::time::timeout(
            Duration::from_secs(30),
            names.wait_for(|names| names.len() > after),
        )
        .await;
    }
    let names = names.borrow();
    Json(json!({"cursor": names.len(), "names": names[after.unwrap_or(names.len())..]}))
}
