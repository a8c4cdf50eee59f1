"""What a chat template makes of a conversation, found by rendering it. The template itself is never changed."""

from hf_clm.model.chat_template.template import ChatTemplate, stop_token_ids, template_of

__all__ = ["ChatTemplate", "stop_token_ids", "template_of"]
