use hostel_machine_config::{MAX_PAYLOAD_BYTES, UserData};

use super::{Server, with_files};
use crate::payload::{FetchError, Fetcher, fetch};

#[tokio::test]
async fn it_presents_its_token_until_the_payload_is_there() {
    let payload = with_files("r1", &[("/etc/a", "a")]);
    let server = Server::start(vec![(511, vec![]), (503, vec![]), (200, payload.to_json())]).await;
    assert_eq!(fetch(&server.user_data.to_json()).await.unwrap(), payload);
    let requests = server.requests.lock();
    assert_eq!(requests.len(), 3);
    for line in [
        "GET /ignition HTTP/1.1",
        "authorization: Bearer c2VjcmV0",
        "nodepool: clusters/demo",
        "targetconfigversionhash: r1",
    ] {
        assert!(
            requests[2].lines().any(|sent| sent == line),
            "{}",
            requests[2]
        );
    }
}

#[tokio::test]
async fn a_final_answer_is_neither_retried_nor_followed() {
    for (status, body, expected) in [
        (401, vec![], "refused the request with 401"),
        (302, vec![], "refused the request with 302"),
        (200, b"<html>".to_vec(), "payload: expected value"),
        (200, vec![b' '; MAX_PAYLOAD_BYTES + 1], "more than 32 MiB"),
    ] {
        let server = Server::start(vec![(status, body)]).await;
        let error = fetch(&server.user_data.to_json()).await.unwrap_err();
        assert!(error.to_string().contains(expected), "{error}");
        assert_eq!(server.requests.lock().len(), 1);
    }
}

#[tokio::test]
async fn a_server_of_another_authority_never_sees_the_token() {
    let server = Server::start(vec![(200, with_files("r1", &[]).to_json())]).await;
    let other = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    let user_data = UserData {
        ca_pem: other.cert.pem(),
        ..server.user_data.clone()
    };
    let error = Fetcher::new(&user_data.to_json())
        .unwrap()
        .attempt()
        .await
        .unwrap_err();
    assert!(
        matches!(&error, FetchError::Unavailable(why) if why.contains("certificate")),
        "{error}"
    );
    assert!(server.requests.lock().is_empty());
}

#[tokio::test]
async fn unusable_user_data_fails_at_once() {
    let server = Server::start(vec![(500, vec![])]).await;
    let without_ca = UserData {
        ca_pem: "none".into(),
        ..server.user_data.clone()
    };
    let two_lines = UserData {
        node_pool: "a\r\nX-Other: b".into(),
        ..server.user_data.clone()
    };
    for json in [
        b"#cloud-config".to_vec(),
        b"{}".to_vec(),
        without_ca.to_json(),
        two_lines.to_json(),
    ] {
        let error = fetch(&json).await.unwrap_err();
        assert!(error.to_string().contains("user data"), "{error}");
    }
    assert!(server.requests.lock().is_empty());
}
