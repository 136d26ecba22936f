//! The shop's HTTP handlers.

use std::time::Duration;

use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::{Json, Router, routing};
use durable::{Engine, Error};
use serde::{Deserialize, Serialize};
use sqlx::PgPool;

use crate::cart::{ADD, Line, cart};
use crate::orders::{Order, fulfil};
use crate::problem::Problem;

#[derive(Clone)]
struct Shop {
    pool: PgPool,
    engine: Engine,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct NewOrder {
    /// Chosen by the client, so that it can repeat a request whose answer it never got.
    id: String,
    sku: String,
    units: i32,
    approve_within_seconds: Option<u64>,
}

#[derive(Deserialize)]
struct Decision {
    approved: bool,
}

#[derive(Serialize, Deserialize)]
pub struct OrderStatus {
    pub status: String,
    pub reason: Option<String>,
}

pub fn routes(pool: PgPool, engine: Engine) -> Router {
    Router::new()
        .route("/carts/{cart}/lines/{line}", routing::post(add))
        .route("/mails/{order}", routing::get(read_mail))
        .route("/approvals/{token}", routing::post(decide))
        .route("/orders", routing::post(place))
        .route("/orders/{id}", routing::get(show))
        .route("/orders/{id}/cancellation", routing::post(cancel))
        .with_state(Shop { pool, engine })
}

/// Answers with the cart's total. The client names each line, so that it can repeat a request whose answer it never got.
async fn add(
    State(shop): State<Shop>,
    Path((id, name)): Path<(String, String)>,
    Json(line): Json<Line>,
) -> Result<Json<i64>, Problem> {
    let cart = cart::start(&shop.engine, format!("cart-{id}")).await?;
    Ok(Json(cart.request(ADD, line).dedupe_key(name).await?))
}

/// The order and its run commit together, so no crash can leave one without the other.
async fn place(State(shop): State<Shop>, Json(new): Json<NewOrder>) -> Result<StatusCode, Problem> {
    let NewOrder { id, sku, units, approve_within_seconds } = new;
    if units < 1 {
        return Err(Problem::new(StatusCode::UNPROCESSABLE_ENTITY, "`units` must be 1 or more"));
    }
    let mut tx = shop.pool.begin().await?;
    let price = sqlx::query_scalar("SELECT cents::bigint * $2 FROM stock WHERE sku = $1").bind(&sku).bind(units);
    let Some(cents) = price.fetch_optional(&mut *tx).await? else {
        return Err(Problem::new(StatusCode::UNPROCESSABLE_ENTITY, format!("there is no product {sku:?}")));
    };

    let order = Order { id: id.clone(), sku: sku.clone(), units, cents };
    let approve_within = Duration::from_secs(approve_within_seconds.unwrap_or(86_400));
    // The start fails if the id belongs to a different order. So a conflict in the insert can only be a repeated
    // request, and is ignored.
    fulfil::start(&shop.engine, &id, order, approve_within).in_tx(&mut tx).await?;
    let insert = sqlx::query("INSERT INTO orders (id, sku, units) VALUES ($1, $2, $3) ON CONFLICT DO NOTHING");
    insert.bind(id).bind(sku).bind(units).execute(&mut *tx).await?;
    tx.commit().await?;
    Ok(StatusCode::ACCEPTED)
}

async fn show(State(shop): State<Shop>, Path(id): Path<String>) -> Result<Json<OrderStatus>, Problem> {
    let status = sqlx::query_scalar("SELECT status FROM orders WHERE id = $1").bind(&id);
    let Some(status): Option<String> = status.fetch_optional(&shop.pool).await? else {
        return Err(Problem::new(StatusCode::NOT_FOUND, format!("there is no order {id:?}")));
    };
    let mut reason = None;
    // Closing or shipping the order is its run's last step, and the run ends one commit later. Wait for that, or a
    // client that has seen this answer could still have a cancellation accepted.
    if status == "closed" || status == "shipped" {
        match fulfil::handle(&shop.engine, id).result().await {
            Err(Error::Failed(failure) | Error::Cancelled(failure)) => reason = Some(format!("{failure:#}")),
            other => other?,
        }
    }
    Ok(Json(OrderStatus { status, reason }))
}

/// Shows the link that the approver was sent. A real shop would have no such route.
async fn read_mail(State(shop): State<Shop>, Path(order): Path<String>) -> Result<String, Problem> {
    let link = sqlx::query_scalar("SELECT link FROM mails WHERE order_id = $1").bind(order).fetch_optional(&shop.pool);
    link.await?.ok_or_else(|| Problem::new(StatusCode::NOT_FOUND, "there is no mail for that order"))
}

async fn decide(
    State(shop): State<Shop>,
    Path(token): Path<String>,
    Json(decision): Json<Decision>,
) -> Result<StatusCode, Problem> {
    if !shop.engine.complete(token, decision.approved).await? {
        return Err(Problem::new(StatusCode::CONFLICT, "this link has been used"));
    }
    Ok(StatusCode::ACCEPTED)
}

async fn cancel(State(shop): State<Shop>, Path(id): Path<String>) -> Result<StatusCode, Problem> {
    if !fulfil::handle(&shop.engine, id).cancel().await? {
        return Err(Problem::new(StatusCode::CONFLICT, "the order has been shipped or closed"));
    }
    Ok(StatusCode::ACCEPTED)
}
