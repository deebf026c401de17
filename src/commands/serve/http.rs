//! The routes. Dropping a request's future, as a closed connection does, cancels it.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use axum::body::Body;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use serde_json::{Value, json};
use tokio::sync::mpsc;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::UnboundedReceiverStream;

use super::answer::{Answer, Piece};
use super::guard::ContextGuard;
use super::openai::{Chat, Completion, error_body};
use super::rules::Rules;
use super::worker::{Job, Queue};
use crate::error::{Error, Result};
use crate::limits;
use crate::ports::iree::Model;
use crate::report::{say, tell};

/// A client that stalls in mid-body would otherwise keep its place in the queue for ever.
const BODY_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a draining server that has nothing left to compute waits for its clients to read and close.
const PARTING_TIME: Duration = Duration::from_secs(5);

pub struct Service {
    pub model: Arc<Model>,
    pub name: String,
    pub rules: Arc<Rules>,
    pub guard: ContextGuard,
    pub queue: Queue,
    pub slots: usize,
    pub queue_limit: usize,
    pub is_draining: fn() -> bool,
}

struct Refusal(StatusCode, String);

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self(
            if matches!(error, Error::Input(_)) {
                StatusCode::BAD_REQUEST
            } else {
                StatusCode::INTERNAL_SERVER_ERROR
            },
            error.to_string(),
        )
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        (self.0, Json(error_body(self.0.as_u16(), &self.1))).into_response()
    }
}

fn engine_lost() -> Error {
    Error::Environment("the engine has stopped. Restart the server.".into())
}

async fn until(condition: impl Fn() -> bool) {
    while !condition() {
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
}

pub async fn listen(service: Service, address: SocketAddr) -> Result<()> {
    let (is_draining, service) = (service.is_draining, Arc::new(service));
    let failed = |cause| {
        Error::Environment(format!("cannot listen on {address}: {cause}. Choose another --port or --host."))
    };
    let listener = tokio::net::TcpListener::bind(address).await.map_err(failed)?;
    let no_route = |status| async move {
        Refusal(
            status,
            "the routes are POST /v1/chat/completions, GET /v1/models, GET /v1/models/ID and GET /health."
                .into(),
        )
    };
    let routes = Router::new()
        .route("/v1/chat/completions", post(complete))
        .route("/v1/models", get(models))
        .route("/v1/models/{*id}", get(model))
        .route("/health", get(health))
        .fallback(move || no_route(StatusCode::NOT_FOUND))
        .method_not_allowed_fallback(move || no_route(StatusCode::METHOD_NOT_ALLOWED))
        .with_state(service.clone());
    let drain = async move {
        until(is_draining).await;
        tell("draining: no new request is taken");
    };
    // The first call tells the signal handler that SIGTERM now drains.
    is_draining();
    say(format!("listening on http://{}\n", listener.local_addr().map_err(failed)?));
    let serving = tokio::spawn(axum::serve(listener, routes).with_graceful_shutdown(drain).into_future());
    until(|| is_draining() && service.queue.waiting() == 0 && service.queue.active() == 0).await;
    // A connection that is still open after this has sent half a header, or does not read its answer.
    let _ = tokio::time::timeout(PARTING_TIME, serving).await;
    Ok(())
}

fn describe_model(service: &Service) -> Value {
    let context = service.guard.context;
    json!({"id": service.name, "object": "model", "created": 0, "owned_by": "parity", "max_model_len": context})
}

async fn models(State(service): State<Arc<Service>>) -> Json<Value> {
    Json(json!({"object": "list", "data": [describe_model(&service)]}))
}

async fn model(State(service): State<Arc<Service>>, id: Result<Path<String>, PathRejection>) -> Response {
    if id.is_ok_and(|Path(id)| id == service.name) {
        return Json(describe_model(&service)).into_response();
    }
    let mut body =
        error_body(404, &format!("there is no such model. This server has only {}.", service.name));
    body["error"]["code"] = "model_not_found".into();
    (StatusCode::NOT_FOUND, Json(body)).into_response()
}

async fn health(State(service): State<Arc<Service>>) -> Json<Value> {
    let (active, slots) = (service.queue.active(), service.slots);
    Json(json!({
        "status": "ok",
        "slots": {"total": slots, "active": active, "free": slots.saturating_sub(active)},
        "queue": {"waiting": service.queue.waiting(), "limit": service.queue_limit},
        "context": service.guard.context,
    }))
}

async fn read_body(body: Body) -> Result<Vec<u8>, Refusal> {
    let (mut bytes, mut length, mut chunks) = (Vec::new(), 0, body.into_data_stream());
    // A body over the limit is still read, without being kept: a client that is cut off while it
    // sends never sees the answer.
    let read = async {
        while let Some(chunk) = chunks.next().await {
            let chunk = chunk.map_err(|cause| {
                Refusal(StatusCode::BAD_REQUEST, format!("the body is cut off: {cause}."))
            })?;
            length += chunk.len();
            if length <= limits::REQUEST_BODY_BYTES {
                bytes.extend_from_slice(&chunk);
            }
        }
        Ok(())
    };
    let late = |_| {
        Refusal(
            StatusCode::REQUEST_TIMEOUT,
            format!("the body did not arrive within {} seconds.", BODY_TIMEOUT.as_secs()),
        )
    };
    let outcome = tokio::time::timeout(BODY_TIMEOUT, read).await.map_err(late).flatten();
    if length > limits::REQUEST_BODY_BYTES {
        return Err(Refusal(
            StatusCode::PAYLOAD_TOO_LARGE,
            format!("the body is over {} bytes. Send smaller pictures.", limits::REQUEST_BODY_BYTES),
        ));
    }
    outcome.map(|()| bytes)
}

async fn complete(State(service): State<Arc<Service>>, body: Body) -> Result<Response, Refusal> {
    static COMPLETIONS: AtomicU64 = AtomicU64::new(0);
    let full = || {
        Refusal(
            StatusCode::TOO_MANY_REQUESTS,
            format!("the queue's {} places are taken. Try again shortly.", service.queue_limit),
        )
    };
    let ticket = service.queue.ticket(service.queue_limit, service.slots).ok_or_else(full)?;
    if (service.is_draining)() {
        return Err(Refusal(StatusCode::SERVICE_UNAVAILABLE, "the server is shutting down.".into()));
    }
    let (body, shared) = (read_body(body).await?, service.clone());
    let plan = move || -> Result<_> {
        let chat = Chat::parse(&body)?;
        drop(body);
        shared.guard.refuse_long_text(&shared.model, &chat.request)?;
        let mut prepared = shared.model.prepare(&chat.request)?;
        shared.guard.admit(&shared.model, &mut prepared, chat.max_tokens)?;
        Ok((prepared, chat))
    };
    let (prepared, Chat { request, stop, preferences, stream: is_streamed, stream_usage, .. }) =
        tokio::task::spawn_blocking(plan).await.map_err(|_| engine_lost())??;
    drop(request);

    let created = jiff::Timestamp::now().as_second();
    let completion = Completion {
        id: format!("chatcmpl-{created:x}-{}", COMPLETIONS.fetch_add(1, Ordering::Relaxed)),
        model: service.name.clone(),
        created,
        prompt_tokens: prepared.ids.len(),
        image_tokens: prepared.is_feature.iter().filter(|&&flag| flag).count(),
    };
    let answer = Answer::new(&prepared.ids, service.rules.clone(), preferences, stop);
    let (reply, mut arriving) = mpsc::unbounded_channel();
    service.queue.submit(Job { prepared, answer, reply, ticket })?;
    // The status waits for the first token, since a damaged picture shows only when it is decoded.
    let first = arriving.recv().await.ok_or_else(engine_lost)??;
    if is_streamed {
        return Ok(stream(completion, first, arriving, stream_usage));
    }
    let mut pieces = vec![first];
    while pieces.last().is_some_and(|piece| piece.ending.is_none()) {
        pieces.push(arriving.recv().await.ok_or_else(engine_lost)??);
    }
    Ok(([(header::CONTENT_TYPE, "application/json")], completion.whole(&pieces)).into_response())
}

fn stream(
    completion: Completion,
    first: Piece,
    rest: mpsc::UnboundedReceiver<Result<Piece>>,
    with_usage: bool,
) -> Response {
    let mut count = 0;
    let events = tokio_stream::once(Ok(first)).chain(UnboundedReceiverStream::new(rest)).map(move |piece| {
        count += 1;
        let events = match piece {
            Ok(piece) => completion.events(piece, count, with_usage),
            Err(error) => vec![error_body(500, &error.to_string()).to_string()],
        };
        Ok::<_, Infallible>(events.iter().map(|event| format!("data: {event}\n\n")).collect::<String>())
    });
    (
        [(header::CONTENT_TYPE, "text/event-stream"), (header::CACHE_CONTROL, "no-cache")],
        Body::from_stream(events),
    )
        .into_response()
}
