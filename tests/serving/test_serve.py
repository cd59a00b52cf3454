import os
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

import fedaim
from fedaim.serving.worker import Worker
from tests.data.volumes import rearranged, voxels, write_series
from tests.serving.running import QUESTION, TOKEN, data_url, message, serving
from tests.support import STORED

CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module")
def web():
    with httpx.Client(trust_env=False, timeout=60) as client:
        yield client


@pytest.fixture(scope="module")
def address(answerer):
    with serving(answerer, megabytes=1) as found:
        yield found


def client_of(address, key="unused"):
    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"{address}/v1", api_key=key, max_retries=0, http_client=direct)


def ask(web, address, *contents, **fields):
    files = [("image", ("Jane Doe.png", content)) for content in contents]
    return web.post(f"{address}/ask", files=files, data={"question": QUESTION, **fields})


def chances(row):
    return {found["answer"]: found["probability"] for found in row["top"]}


def until(is_so):
    deadline = time.monotonic() + 60
    while not is_so():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_the_openai_package_gets_what_ask_gives(cli, address, finished_run, scenes):
    client, questions = client_of(address), [QUESTION, "Is there a square?", "Who won the world cup?"]
    assert [model.id for model in client.models.list()] == ["clinic"]
    for scene in scenes[:2]:
        rows = cli("ask", finished_run / "clients/site-c", scene, *questions, "--json").json
        for question, row in zip(questions, rows, strict=True):
            asked = {"model": "any", "messages": [message(question, data_url(scene.read_bytes()))], "temperature": 1}
            reply = client.chat.completions.create(**asked)
            refusal = f"I cannot say: {row['unsure']}. My guess: " if row["unsure"] else ""
            assert reply.choices[0].message.content == refusal + row["answer"]
            assert chances(reply.fedaim) == pytest.approx(chances(row), abs=1e-5)
            pieces = client.chat.completions.create(**asked, stream=True)
            assert "".join(piece.choices[0].delta.content or "" for piece in pieces) == refusal + row["answer"]


def test_a_later_question_is_about_the_last_image(web, address, scenes):
    first, second = (scene.read_bytes() for scene in scenes[:2])
    said = [
        {"role": "system", "content": "Be brief."},
        message("What?", data_url(first)),
        message("", data_url(second)),
    ]
    said += [{"role": "assistant", "content": None}, {"role": "user", "content": QUESTION}]
    found = web.post(address + CHAT, json={"messages": said}).json()["fedaim"]
    assert chances(found) == chances(ask(web, address, second).json()) != chances(ask(web, address, first).json())


def test_views_and_slices_in_any_order_are_one_sample(web, address, answerer, scenes, tmp_path):
    slices = write_series(tmp_path, *rearranged(voxels(), (0, 1, 2), (False,) * 3))
    for files, sample in ((scenes[:2], scenes[:2]), (sorted(slices), tmp_path), (slices[:1], slices[0])):
        row = ask(web, address, *(file.read_bytes() for file in files), top=2, look=True).json()
        assert chances(row) == pytest.approx(answerer.ask_all([sample], [QUESTION], 2)[0][0], abs=1e-5)
        assert row["look"].startswith("data:image/jpeg;base64,")
    assert set(web.get(f"{address}/openapi.json").json()["paths"]) == {"/ask", "/caption", CHAT, "/v1/models"}


def test_bad_requests_get_a_status_and_the_cause(web, address, scenes):
    image = scenes[0].read_bytes()

    def chat(*messages, **fields):
        return web.post(address + CHAT, json={"messages": messages, **fields})

    as_json = {"headers": {"Content-Type": "application/json"}}
    half_a_letter = f'{{"messages": [{message("?", data_url(image))}]}}'.replace("'", '"').replace("?", r"\ud800")
    for reply, status, cause in [
        (ask(web, address, b"no image"), 400, "is not a JPEG"),
        (ask(web, address, image[:60]), 400, "The image"),
        (ask(web, address, image, b""), 400, "file 2, which is empty"),
        (ask(web, address), 400, "image: Field required"),
        (ask(web, address, image, question=" "), 400, "from 1 to 10,000"),
        (ask(web, address, image, top=0), 400, "top: "),
        (ask(web, address, bytes(1_100_000)), 413, "over 1 MB"),
        (web.post(address + CHAT, content=iter([bytes(600_000)] * 2), **as_json), 413, "over 1 MB"),
        (web.post(address + CHAT, content=b"{", **as_json), 400, "JSON"),
        (web.post(address + CHAT, content=half_a_letter, **as_json), 400, "nicode"),
        (web.post(f"{address}/caption", files={"image": image}), 400, "Use /ask"),
        (chat(message(QUESTION, f"{address}/openapi.json")), 400, "fetches no URL"),
        (chat(message(QUESTION, str(scenes[0]))), 400, "fetches no URL"),
        (chat(message(QUESTION, "data:image/png;base64,@@")), 400, "not valid base64"),
        (chat(message(QUESTION)), 400, "has no image"),
        (chat(), 400, "has no image"),
        (chat(message("", data_url(image))), 400, "Add one"),
        (chat(message(QUESTION, data_url(image)), n=2), 400, "n: "),
        (chat({"role": "user", "content": [{"type": "input_audio"}]}), 400, "input_audio"),
        (web.get(f"{address}/v1/models", headers={"Host": "pages.example"}), 403, "only as localhost"),
        (web.get(f"{address}/docs"), 404, "Not Found"),
    ]:
        said = reply.json()["error"]["message"]
        assert reply.status_code == status and cause in said and "Jane" not in said and len(said) < 300, said


def test_waiting_requests_go_together_and_a_full_queue_says_so(web, answerer, scenes, monkeypatch):
    contents = [*(scene.read_bytes() for scene in scenes[:4]), b"broken"]
    go_on, sizes, given, rows, do = threading.Event(), [], [], Worker._rows, Worker.do

    def held(worker, jobs):
        sizes.append(len(jobs))
        assert go_on.wait(60)
        return rows(worker, jobs)

    monkeypatch.setattr(Worker, "_rows", held)
    monkeypatch.setattr(Worker, "do", lambda worker, job: given.append(job) or do(worker, job))
    with serving(answerer, queue=5) as address, ThreadPoolExecutor(5) as callers:
        replies = [callers.submit(ask, web, address, contents[0])]
        until(lambda: sizes)
        replies += [callers.submit(ask, web, address, content) for content in contents[1:]]
        until(lambda: len(given) == 5)
        one_more = ask(web, address, contents[0])
        go_on.set()
        assert (one_more.status_code, one_more.headers["Retry-After"]) == (503, "1")
        assert [reply.result().status_code for reply in replies] == [200] * 4 + [400] and sizes[:2] == [1, 4]
        assert ask(web, address, contents[0]).status_code == 200
    for reply, [expected] in zip(replies, answerer.ask_all(scenes[:4], [QUESTION], 3), strict=False):
        assert chances(reply.result().json()) == pytest.approx(expected, abs=1e-5)


def test_a_caller_that_stalls_loses_its_place(web, answerer):
    head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{{"
    with serving(answerer, queue=1, seconds=0.2) as address:
        with socket.create_connection(("127.0.0.1", httpx.URL(address).port), 60) as caller:
            caller.sendall(head.encode())
            assert caller.recv(100).startswith(b"HTTP/1.1 408")
        assert web.post(address + CHAT).status_code == 400


def test_with_a_token_only_the_page_is_open(web, answerer, scenes):
    with serving(answerer, TOKEN) as address:
        assert web.get(address).status_code == 200 and ask(web, address, scenes[0].read_bytes()).status_code == 401
        with pytest.raises(openai.AuthenticationError):
            client_of(address, TOKEN[:-1]).models.list()
        assert client_of(address, TOKEN).models.list().data[0].tasks == ["vqa"]


def test_the_command_stops_before_it_serves(cli, finished_run, monkeypatch):
    model = finished_run / "clients/site-c"
    monkeypatch.delenv("FEDAIM_TOKEN", raising=False)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = "--port", taken.getsockname()[1]  # so that nothing could listen, were a check to fail
        assert "needs a token" in cli("serve", model, "--host", "0.0.0.0", *port).error
        assert "another --port" in cli("serve", model, *port).error
        assert "clients/site-a" in cli("serve", finished_run, "--port", 0).error
        monkeypatch.setenv("FEDAIM_TOKEN", "short")
        assert "16 or more" in cli("serve", model, *port).error


@pytest.mark.parametrize("folder", ["a137ab0/finished/clients/a", "0.2/comparison/runs/seed-0/federated/clients/d"])
def test_a_stored_model_is_served_and_says_that_it_is_not_calibrated(web, scenes, folder):
    model, image = fedaim.load_model(STORED / folder), scenes[0].read_bytes()
    with serving(model) as address:
        reply = web.post(address + CHAT, json={"messages": [message(QUESTION, data_url(image))]}).json()
        assert web.get(f"{address}/v1/models").json()["data"][0]["calibrated"] is reply["fedaim"]["calibrated"] is False
    expected = model.ask(image, QUESTION) if model.task == "vqa" else model.caption(image)
    assert reply["choices"][0]["message"]["content"] == expected


@pytest.mark.slow
def test_the_command_serves_until_it_is_stopped(web, finished_run, scenes):
    command = [sys.executable, "-m", "fedaim", "serve", finished_run / "clients/site-a", "--port", "0"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "env": os.environ | {"FEDAIM_TOKEN": ""}}
    with subprocess.Popen(command, text=True, **pipes) as server:
        try:
            address = server.stdout.readline().split()[2]
            row = web.post(f"{address}caption", files={"image": scenes[0].read_bytes()}).json()
        finally:
            server.send_signal(signal.SIGTERM)
        assert "Traceback" not in server.communicate(timeout=60)[1]
    assert row["caption"] == fedaim.load_model(finished_run / "clients/site-a").caption(scenes[0])
