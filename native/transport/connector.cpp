#include "transport/connector.h"

#include <algorithm>

namespace framelane {

void Handshake::start(Channel channel) {
  stop();
  if (!channel.send(owner.greeting, owner.fds)) return on_hang_up_();
  watch_.start(channel.fd(), [this] { poll(); });
  channel_ = std::move(channel);
}

void Handshake::poll() {
  if (!channel_) return;
  try {
    std::optional<Received> answer = channel_.receive();
    if (!answer) return;
    if (const auto* refusal = answer->as<Refusal>()) throw error_of(*refusal);
    watch_.stop();
    owner.on_answer(std::exchange(channel_, {}), std::move(*answer));
  } catch (const HungUp&) {  // It died, or could not take us just now.
    stop();
    on_hang_up_();
  } catch (const Error& error) {
    stop();
    owner.on_failure(error);
  }
}

void Handshake::stop() {
  watch_.stop();
  channel_.close();
}

Connector::Connector(std::string path, Handshake::Owner owner, std::function<void()> on_nobody)
    : path_(std::move(path)),
      on_nobody_(std::move(on_nobody)),
      handshake_(std::move(owner), [this] { retry_later(); }) {}

void Connector::start() {
  since_ns_ = now_ns();
  try_once();
}

void Connector::retry_later() {
  stop();
  const int64_t delay_ns = std::clamp((now_ns() - since_ns_) / 4, 2 * kMillisecond, kSecond / 4);
  retry_.start(delay_ns, [this] { try_once(); });
}

void Connector::stop() {
  retry_.stop();
  handshake_.stop();
}

void Connector::try_once() {
  stop();
  try {
    std::optional<Channel> channel = Channel::connect(path_);
    finds_nobody_ = !channel;
    if (channel) return handshake_.start(std::move(*channel));
    retry_later();
    if (on_nobody_) on_nobody_();
  } catch (const Error& error) {
    stop();
    handshake_.owner.on_failure(error);
  }
}

std::string Connector::explain_wait(const std::string& role) const {
  if (!finds_nobody_) {
    return concat("its ", role, " does not answer. It may be paused, or out of descriptors.");
  }
  return concat("there is no ", role, " at ", path_,
                ". Start it, and check that it uses the same name and FRAMELANE_DIR.");
}

}  // namespace framelane
