//! A web dashboard, as an axum 0.8 router. Needs the feature `dashboard`.
//!
//! It lets an operator inspect runs, queues, schedules and workers in a browser, and change them if you allow it. It
//! is a top layer, built on [`admin`](crate::admin): its handlers turn requests into calls of that API or the engine's.
//!
//! It shows every run's ids, errors and payloads to whoever can reach it, so mount it behind your own
//! authentication. Its assets are in the binary, and its pages load nothing from elsewhere.
//!
//! ```no_run
//! use axum::extract::Request;
//! use axum::http::StatusCode;
//! use axum::middleware::{self, Next};
//! use axum::response::Response;
//! use durable::admin::Operator;
//! use durable::dashboard::Dashboard;
//!
//! # fn signed_in_admin(_: &Request) -> Option<String> { None }
//! async fn require_admin(mut request: Request, next: Next) -> Result<Response, StatusCode> {
//!     let name = signed_in_admin(&request).ok_or(StatusCode::FORBIDDEN)?;
//!     request.extensions_mut().insert(Operator::new(name)); // actions are recorded under it
//!     Ok(next.run(request).await)
//! }
//!
//! # fn app(engine: durable::Engine) -> axum::Router {
//! let dashboard = Dashboard::new(&engine).allow_actions(true).router().layer(middleware::from_fn(require_admin));
//! axum::Router::new().nest_service("/ops/workflows", dashboard)
//! # }
//! ```

mod actions;
mod assets;
mod authorized;
mod bulk;
mod reads;
mod refusal;
mod search;

use axum::Router;
use axum::extract::DefaultBodyLimit;
use axum::http::{HeaderValue, header};
use axum::middleware::map_response;
use axum::response::Response;
use axum::routing::{get, post};

use crate::Engine;
use crate::admin::Admin;

/// Configures the dashboard.
#[derive(Clone, Debug)]
#[must_use = "a dashboard does nothing until its `router` is served"]
pub struct Dashboard {
    admin: Admin,
    allows_actions: bool,
}

impl Dashboard {
    /// A read-only dashboard of all the runs in the engine's schema. The engine may be a worker or a client.
    pub fn new(engine: &Engine) -> Self {
        Self { admin: engine.admin().allow_partial(), allows_actions: false }
    }

    /// Whether it may change runs, queues and schedules. It refuses such a request from another site's page.
    ///
    /// An action is recorded under the [`Operator`](crate::admin::Operator) in the request's extensions, or else
    /// under `dashboard`.
    pub fn allow_actions(mut self, allows_actions: bool) -> Self {
        self.allows_actions = allows_actions;
        self
    }

    /// The router, to serve or to mount under any prefix. With `nest_service` it answers at the prefix both with and
    /// without a last slash, and with `nest` only without. Under it, `/metrics` has the [gauges](Admin::gauges) for Prometheus. The other
    /// routes are its pages' own, and may change.
    pub fn router(self) -> Router {
        // A payload comes as JSON inside a JSON string, where each of its bytes may take two.
        let body_limit = self.admin.engine().size_limit().saturating_mul(2).saturating_add(2 << 20);
        Router::new()
            .route("/", get(assets::page))
            .route("/assets/{name}", get(assets::asset))
            .route("/api/settings", get(reads::settings))
            .route("/api/overview", get(reads::overview))
            .route("/api/runs", get(reads::runs))
            .route("/api/run", get(reads::run).post(actions::on_run))
            .route("/api/steps", get(reads::steps))
            .route("/api/payload", get(reads::payload))
            .route("/api/queues", get(reads::queues))
            .route("/api/schedules", get(reads::schedules))
            .route("/api/workers", get(reads::workers))
            .route("/api/problems", get(reads::problems))
            .route("/api/export", get(reads::export))
            .route("/api/workflows", get(reads::workflows))
            .route("/api/running", get(reads::running))
            .route("/api/actions", get(reads::fleet_actions))
            .route("/api/checkup", get(reads::checkup))
            .route("/metrics", get(reads::metrics))
            .route("/api/start", post(actions::start))
            .route("/api/request", post(actions::request))
            .route("/api/complete", post(actions::complete))
            .route("/api/workflow", post(actions::on_workflow))
            .route("/api/queue", post(actions::on_queue))
            .route("/api/schedule", post(actions::on_schedule))
            .route("/api/bulk", post(bulk::begin))
            .route("/api/bulk/dry-run", post(bulk::dry_run))
            .route("/api/bulk/stop", post(bulk::stop))
            .layer(DefaultBodyLimit::max(body_limit))
            .layer(map_response(add_security_headers))
            .with_state(self)
    }
}

/// Adds the headers that keep stored text from running as a script, other sites from framing the page, and caches from
/// keeping payloads.
async fn add_security_headers(mut response: Response) -> Response {
    let policy = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
                  base-uri 'none'; form-action 'none'; frame-ancestors 'none'";
    for (name, value) in [
        (header::CONTENT_SECURITY_POLICY, policy),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::REFERRER_POLICY, "same-origin"),
        (header::CACHE_CONTROL, "no-store"),
    ] {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}
