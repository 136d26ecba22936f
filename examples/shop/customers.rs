//! A cart and five orders over HTTP, each with a different outcome.

use std::time::Duration;

use anyhow::{Context, ensure};
use reqwest::StatusCode;
use serde_json::{Value, json};

use crate::api::OrderStatus;
use crate::loopback;

pub async fn visit(url: &str) -> anyhow::Result<()> {
    let shop = Client { http: loopback::client()?, url: url.to_owned() };
    let teapots = |id, units| json!({ "id": id, "sku": "teapot", "units": units });

    // The second line is sent twice, as by a client that lost the first answer, and counts once.
    for (line, total) in [(1, "4200"), (2, "8400"), (2, "8400")] {
        let answer = shop
            .post(&format!("/carts/ann/lines/{line}"), json!({ "sku": "teapot", "units": 1 }), StatusCode::OK)
            .await?;
        ensure!(answer == total, "expected a total of {total}");
    }
    shop.post("/carts/ann/lines/3", json!({ "sku": "kettle", "units": 1 }), StatusCode::UNPROCESSABLE_ENTITY).await?;

    // An order can be sent twice too.
    shop.post("/orders", teapots("approved", 2), StatusCode::ACCEPTED).await?;
    shop.post("/orders", teapots("approved", 2), StatusCode::ACCEPTED).await?;
    shop.post("/orders", teapots("approved", 3), StatusCode::CONFLICT).await?;
    let link = shop.link_for("approved").await?;
    shop.post(&format!("{link}0"), json!({ "approved": false }), StatusCode::NOT_FOUND).await?;
    shop.post(&link, json!({ "approved": true }), StatusCode::ACCEPTED).await?;
    shop.post(&link, json!({ "approved": false }), StatusCode::CONFLICT).await?;
    shop.wait_for("approved", "shipped", None).await?;
    shop.post("/orders/approved/cancellation", json!({}), StatusCode::CONFLICT).await?;

    shop.post("/orders", teapots("rejected", 1), StatusCode::ACCEPTED).await?;
    shop.wait_for("rejected", "awaiting approval", None).await?;
    shop.post(&shop.link_for("rejected").await?, json!({ "approved": false }), StatusCode::ACCEPTED).await?;
    shop.wait_for("rejected", "closed", Some("rejected")).await?;

    let hurried = json!({ "id": "ignored", "sku": "teapot", "units": 3, "approve_within_seconds": 1 });
    shop.post("/orders", hurried, StatusCode::ACCEPTED).await?;
    shop.wait_for("ignored", "closed", Some("not approved in time")).await?;
    shop.post(&shop.link_for("ignored").await?, json!({ "approved": true }), StatusCode::GONE).await?;

    shop.post("/orders", teapots("too-many", 9), StatusCode::ACCEPTED).await?;
    shop.wait_for("too-many", "closed", Some("out of stock")).await?;

    shop.post("/orders", teapots("cancelled", 4), StatusCode::ACCEPTED).await?;
    shop.wait_for("cancelled", "awaiting approval", None).await?;
    shop.post("/orders/cancelled/cancellation", json!({}), StatusCode::ACCEPTED).await?;
    shop.wait_for("cancelled", "closed", Some("the run was cancelled")).await
}

struct Client {
    http: reqwest::Client,
    url: String,
}

impl Client {
    async fn post(&self, path: &str, body: Value, expected: StatusCode) -> anyhow::Result<String> {
        let response = self.http.post(format!("{}{path}", self.url)).json(&body).send().await?;
        let (status, answer) = (response.status(), response.text().await?);
        println!("POST {path} {body} -> {status} {}", answer.trim_end());
        ensure!(status == expected, "expected {expected}");
        Ok(answer)
    }

    /// Waits for the mail about this order, and returns the link in it.
    async fn link_for(&self, order: &str) -> anyhow::Result<String> {
        let poll = async {
            loop {
                let response = self.http.get(format!("{}/mails/{order}", self.url)).send().await?;
                if response.status() != StatusCode::NOT_FOUND {
                    return anyhow::Ok(response.error_for_status()?.text().await?);
                }
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
        };
        tokio::time::timeout(Duration::from_secs(60), poll)
            .await
            .with_context(|| format!("no mail came for {order:?}"))?
    }

    async fn wait_for(&self, id: &str, status: &str, reason: Option<&str>) -> anyhow::Result<()> {
        let poll = async {
            loop {
                let response = self.http.get(format!("{}/orders/{id}", self.url)).send().await?;
                let order: OrderStatus = response.error_for_status()?.json().await?;
                if order.status == status {
                    return anyhow::Ok(order);
                }
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
        };
        let order = tokio::time::timeout(Duration::from_secs(60), poll).await;
        let order = order.with_context(|| format!("order {id:?} never came to be {status}"))??;
        println!("GET  /orders/{id} -> {}", serde_json::to_string(&order)?);
        ensure!(order.reason.as_deref() == reason, "expected the reason {reason:?}");
        Ok(())
    }
}
